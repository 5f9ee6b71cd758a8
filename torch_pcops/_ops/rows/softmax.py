"""The softmax over the rows of each segment."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, optional_contiguous
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.segments import reduce_segments, segment_count, segment_index

_fill = raw("segment_softmax")


def _compute(
    feats: Tensor, grad: Tensor | None, index: Tensor | None, ptr: Tensor | None, size: int
) -> Tensor:
    feats, grad = contiguous("feats", feats, "N", "C"), optional_contiguous("grad", grad, "N", "C")
    index, ptr = optional_contiguous("index", index, "N"), optional_contiguous("ptr", ptr, "S + 1")
    out = feats.new_empty(feats.shape)
    _fill(feats, grad, index, ptr, size, out)
    return out


@operator("segment_softmax(Tensor feats, Tensor? index, Tensor? ptr, SymInt size) -> Tensor")
def _softmax(feats: Tensor, index: Tensor | None, ptr: Tensor | None, size: int) -> Tensor:
    return _compute(feats, None, index, ptr, size)


@operator(
    "segment_softmax_backward(Tensor feats, Tensor grad, Tensor? index, Tensor? ptr, SymInt size)"
    " -> Tensor"
)
def _backward(
    feats: Tensor, grad: Tensor, index: Tensor | None, ptr: Tensor | None, size: int
) -> Tensor:
    """It starts from the input again, so that a result rounded to a half type costs no accuracy."""
    return _compute(feats, grad, index, ptr, size)


@_softmax.gradient
class SegmentSoftmaxFunction(Function):
    """:func:`segment_softmax` as ``apply(feats, index, ptr, size)``."""

    @staticmethod
    def forward(
        ctx: Any,
        feats: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Tensor:
        ctx.size = segment_count(index, ptr, size)
        out = _softmax(feats, index, ptr, ctx.size)
        ctx.save_for_backward(feats, index, ptr)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats, index, ptr = ctx.saved_tensors
        return _backward(feats, grad, index, ptr, ctx.size), None, None, None


@_backward.gradient
class _BackwardFunction(Function):
    """The Jacobian J is symmetric, and u · J v is the covariance of u and v under the softmax."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.size = args
        ctx.save_for_backward(*tensors)
        return _backward(*args)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        feats, grad, index, ptr = ctx.saved_tensors
        segments = index, ptr, ctx.size
        shares = _softmax(feats, *segments)
        if index is None:
            index = segment_index(ptr, feats.shape[0], False)
        u, v = (
            x - gather_rows(reduce_segments(shares * x, *segments, "sum"), index)
            for x in (outer, grad)
        )
        return (
            _backward(feats, u * v, *segments),
            _backward(feats, outer, *segments),
            None,
            None,
            None,
        )


def segment_softmax(
    feats: Tensor,
    index: Tensor | None = None,
    *,
    ptr: Tensor | None = None,
    size: int | None = None,
) -> Tensor:
    """The softmax of each channel over the rows of each segment. Give either `index` or `ptr`.

    Args:
        feats: (N, C), of any floating type. -inf gets 0. As in ``torch.softmax``, a segment's
            channel is NaN throughout if it holds NaN or +inf, or only -inf.
        index, ptr, size: the segments, as for :func:`segment_reduce`. A row of index -1 gets 0.

    Returns:
        (N, C) of `feats`' type. Results repeat bit for bit.

    Example:
        >>> segment_softmax(torch.zeros(4, 1), torch.tensor([0, 1, 0, -1])).flatten()
        tensor([0.5000, 1.0000, 0.5000, 0.0000])
    """
    return _softmax(feats, index, ptr, segment_count(index, ptr, size))
