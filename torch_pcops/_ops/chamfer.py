"""The chamfer distance between two clouds."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.clouds import cloud_pairs
from torch_pcops._ops.neighbors import distance_gradients

_fill_chamfer = raw("chamfer_distance")


@operator(
    "chamfer_distance(Tensor a, Tensor b, Tensor? a_lengths, Tensor? b_lengths, "
    "Tensor? a_ptr=None, Tensor? b_ptr=None, SymInt? max_points=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def _chamfer(a: Tensor, b: Tensor, *sizes: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = cloud_pairs(("a", "b", "a_", "b_"), a, b, *sizes)
    a, b, ptr = inputs[0], inputs[1], inputs[4]
    batch = a.shape[0] if a.dim() == 3 else 1 if ptr is None else ptr.shape[0] - 1
    outputs = (
        a.new_empty(batch),
        a.new_empty(*a.shape[:-1], dtype=torch.int64),
        a.new_empty(*b.shape[:-1], dtype=torch.int64),
        a.new_empty(2, batch),
    )
    _fill_chamfer(*inputs, *outputs)
    return outputs


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else first + second


@_chamfer.gradient
class ChamferDistanceFunction(Function):
    """:func:`chamfer_distance` as ``apply(a, b, a_lengths, b_lengths, a_ptr, b_ptr, max_points)``.

    All but the clouds may be left out. Returns the (B,) distances, the index of each point's
    nearest neighbour in the other cloud, and the (2, B) weight of one term in each mean.
    """

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        a_lengths: Tensor | None = None,
        b_lengths: Tensor | None = None,
        a_ptr: Tensor | None = None,
        b_ptr: Tensor | None = None,
        max_points: int | None = None,
    ) -> tuple[Tensor, ...]:
        distance, *matches = _chamfer(a, b, a_lengths, b_lengths, a_ptr, b_ptr, max_points)
        ctx.mark_non_differentiable(*matches)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a, b, *matches, a_ptr, b_ptr)
        return distance, *matches

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        a, b, a_idx, b_idx, weight, a_ptr, b_ptr = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:2]
        a_grad, b_grad = (weight * grad).unbind()
        a_pulls = distance_gradients(a, b, a_idx.unsqueeze(-1), a_grad, wanted, a_ptr, b_ptr)
        b_pulls = distance_gradients(b, a, b_idx.unsqueeze(-1), b_grad, wanted[::-1], b_ptr, a_ptr)
        return _add(a_pulls[0], b_pulls[1]), _add(a_pulls[1], b_pulls[0]), *(None,) * 5


def chamfer_distance(
    a: Tensor,
    b: Tensor,
    *,
    a_lengths: Tensor | None = None,
    b_lengths: Tensor | None = None,
    reduction: str = "mean",
    a_ptr: Tensor | None = None,
    b_ptr: Tensor | None = None,
    max_points: int | None = None,
) -> Tensor:
    """The mean squared distance from `a` to its nearest points in `b`, plus that from `b` to `a`.

    Each mean runs over the points within the length, and a row with a NaN is no point. A pair in
    which either cloud is empty gives 0. A cloud with an infinite coordinate, or with nothing but
    NaN rows, has diverged: that pair's distance and gradients are NaN.

    Args:
        a: (B, M, D), or (M, D) packed end to end.
        b: (B, N, D) or (N, D), of the same floating type. Half precision is widened to float32.
        a_lengths: (B,) the number of points in each padded cloud of `a`.
        b_lengths: the same for `b`.
        reduction: "mean" or "sum" over the batch, or "none".
        a_ptr: (B + 1,) the row at which each packed cloud of `a` starts, and then M.
        b_ptr: the same for `b`.
        max_points: a bound on the largest packed cloud of either side, which may buy speed.

    Returns:
        A scalar, or (B,) for "none", differentiable in both clouds.

    Example:
        >>> b = torch.tensor([[[1.0, 0, 0], [0, 3, 0]]])
        >>> chamfer_distance(torch.zeros(1, 1, 3), b)
        tensor(6.)
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    distance = _chamfer(a, b, a_lengths, b_lengths, a_ptr, b_ptr, max_points)[0]
    if reduction == "none":
        return distance
    return distance.mean() if reduction == "mean" else distance.sum()
