"""The chamfer distance between two clouds."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import coordinates, optional_contiguous
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.neighbors import distance_gradients

_fill_chamfer = raw("chamfer_distance")


@operator(
    "chamfer_distance(Tensor a, Tensor b, Tensor? a_lengths, Tensor? b_lengths) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def _chamfer(
    a: Tensor, b: Tensor, a_lengths: Tensor | None, b_lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, b = coordinates("a", a, "B", "M", "D"), coordinates("b", b, "B", "N", "D")
    batch = a.shape[0]
    outputs = (
        a.new_empty(batch),
        a.new_empty(batch, a.shape[1], dtype=torch.int64),
        a.new_empty(batch, b.shape[1], dtype=torch.int64),
        a.new_empty(2, batch),
    )
    a_lengths = optional_contiguous("a_lengths", a_lengths, "B")
    _fill_chamfer(a, b, a_lengths, optional_contiguous("b_lengths", b_lengths, "B"), *outputs)
    return outputs


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else first + second


@_chamfer.gradient
class ChamferDistanceFunction(Function):
    """:func:`chamfer_distance` as ``apply(a, b, a_lengths=None, b_lengths=None)``, unreduced.

    Returns the (B,) distances, the (B, M) and (B, N) indices of each point's nearest neighbour in
    the other cloud, and the (2, B) weight of one term in each direction's mean.
    """

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        a_lengths: Tensor | None = None,
        b_lengths: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        distance, *matches = _chamfer(a, b, a_lengths, b_lengths)
        ctx.mark_non_differentiable(*matches)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a, b, *matches)
        return distance, *matches

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        a, b, a_idx, b_idx, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:2]
        a_grad, b_grad = (weight * grad).unbind()
        a_pulls = distance_gradients(a, b, a_idx.unsqueeze(2), a_grad, wanted)
        b_pulls = distance_gradients(b, a, b_idx.unsqueeze(2), b_grad, wanted[::-1])
        return _add(a_pulls[0], b_pulls[1]), _add(a_pulls[1], b_pulls[0]), None, None


def chamfer_distance(
    a: Tensor,
    b: Tensor,
    *,
    a_lengths: Tensor | None = None,
    b_lengths: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean squared distance from `a` to its nearest points in `b`, plus that from `b` to `a`.

    Each mean runs over the valid points: those within the length, with finite coordinates. A pair
    in which either cloud has none gives 0.

    Args:
        a: (B, M, D).
        b: (B, N, D), of the same floating type. Half precision is widened to float32.
        a_lengths: (B,) the number of points in each padded cloud of `a`.
        b_lengths: the same for `b`.
        reduction: "mean" or "sum" over the batch, or "none".

    Returns:
        A scalar, or (B,) for "none", differentiable in both clouds.

    Example:
        >>> b = torch.tensor([[[1.0, 0, 0], [0, 3, 0]]])
        >>> chamfer_distance(torch.zeros(1, 1, 3), b)
        tensor(6.)
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    distance = _chamfer(a, b, a_lengths, b_lengths)[0]
    if reduction == "none":
        return distance
    return distance.mean() if reduction == "mean" else distance.sum()
