"""Reading feature rows at indices. The gradients are sums of rows, which sort the indices."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, optional_contiguous, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.reduce import SumRowsFunction, sum_rows, wide_type

_fill = raw("gather_rows")
_MOST_ROWS = 2**31 - 2


@operator("gather_rows(Tensor feats, Tensor idx, Tensor? centres=None) -> Tensor")
def _gather(feats: Tensor, idx: Tensor, centres: Tensor | None = None) -> Tensor:
    if not isinstance(idx, Tensor):
        raise TypeError(f"idx must be a tensor, got {type(idx).__name__}")
    count = idx.numel()
    if type(count) is int and count > _MOST_ROWS:
        raise ValueError(f"idx must have at most {_MOST_ROWS} elements, got {count}")
    feats = contiguous("feats", feats, "N", "C")
    out = feats.new_empty(*idx.shape, feats.shape[1])
    if centres is None and idx.dim() != 2:
        _fill(
            feats,
            contiguous("idx", idx.reshape(1, count), "M", "K"),
            None,
            out.view(1, count, feats.shape[1]),
        )
    else:
        _fill(
            feats,
            contiguous("idx", idx, "M", "K"),
            optional_contiguous("centres", centres, "M", "D"),
            out,
        )
    return out


@_gather.gradient
class GatherRowsFunction(Function):
    """:func:`gather_rows` as ``apply(feats, idx)``."""

    @staticmethod
    def forward(ctx: Any, feats: Tensor, idx: Tensor, centres: Tensor | None = None) -> Tensor:
        out = _gather(feats, idx, centres)
        ctx.save_for_backward(idx)
        ctx.rows = feats.shape[0]
        ctx.width = centres.shape[1] if centres is not None and centres.requires_grad else None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (idx,) = ctx.saved_tensors
        grad_feats = grad_centres = None
        if ctx.needs_input_grad[0]:
            terms = grad.reshape(idx.numel(), grad.shape[-1])
            grad_feats = sum_rows(terms, idx.reshape(1, idx.numel()), None, ctx.rows, True)
        if ctx.width is not None:
            grad_centres = -torch.where(idx[..., None] >= 0, grad[..., : ctx.width], 0).sum(1)
        return grad_feats, None, grad_centres


def _as_sum(feats: Tensor, idx: Tensor, weight: Tensor) -> tuple[Any, ...]:
    """The arguments of `sum_rows` that interpolate."""
    dtype = wide_type(tensor("feats", feats, "N", "C"))
    if tensor("weight", weight, "M", "K").dtype is not dtype and weight.is_floating_point():
        weight = weight.to(dtype)
    return feats, idx, weight, tensor("idx", idx, "M", "K").shape[0], False, True


class InterpolateRowsFunction(SumRowsFunction):
    """:func:`interpolate_rows` as ``apply(feats, idx, weight)``."""

    @staticmethod
    def forward(ctx: Any, feats: Tensor, idx: Tensor, weight: Tensor) -> Tensor:  # type: ignore[override]
        return SumRowsFunction.forward(ctx, *_as_sum(feats, idx, weight))


def gather_rows(feats: Tensor, idx: Tensor) -> Tensor:
    """The rows that an index names: ``feats[idx]``, except that -1 means none.

    Args:
        feats: (N, C), of any floating, integer or boolean type.
        idx: of any shape, int32 or int64. -1 gives zeros and takes no gradient; any other index
            outside the rows is an IndexError.

    Returns:
        (*idx.shape, C). The gradient repeats bit for bit.

    Example:
        >>> gather_rows(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1, -1]))
        tensor([[3., 4.],
                [0., 0.]])
    """
    return _gather(feats, idx)


def group_rows(feats: Tensor, idx: Tensor, centres: Tensor) -> Tensor:
    """As `gather_rows` for `idx` (M, K), less `centres[m]` (M, D) in the first D channels.

    An index of -1 still gives zeros. Both tensors are float32, or both float64.
    """
    return _gather(feats, idx, tensor("centres", centres, "M", "D"))


def interpolate_rows(feats: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """Weighted sums of each query's neighbours. Both features and weights get their gradient.

    Args:
        feats: (N, C), of any floating type.
        idx: (M, K) for any K, int32 or int64. -1 adds nothing, whatever its weight holds; any other
            index outside the rows is an IndexError.
        weight: (M, K), of any floating type. It is applied, and the sum taken, in float32; for
            float64 features, in float64.

    Returns:
        (M, C) of `feats`' type, where ``out[m]`` is the sum over k of
        ``weight[m, k] * feats[idx[m, k]]``. The gradients repeat bit for bit.

    Example:
        >>> feats, idx = torch.tensor([[10.0], [20.0], [30.0]]), torch.tensor([[0, 2], [1, -1]])
        >>> interpolate_rows(feats, idx, torch.tensor([[0.25, 0.75], [0.5, 0.5]]))
        tensor([[25.],
                [10.]])
    """
    return sum_rows(*_as_sum(feats, idx, weight))
