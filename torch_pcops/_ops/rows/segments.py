"""Reductions of the rows of each segment, which an index or CSR offsets describe."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer, optional_contiguous, tensor
from torch_pcops._core.faults import raise_faults
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.reduce import MODES, unpool_rows

_fill = raw("segment_reduce")
_fill_index = raw("segment_index")
_MOST = 2**31 - 2
# These are reduced as int64.
_NARROW = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def segment_count(index: Tensor | None, ptr: Tensor | None, size: int | None) -> int:
    """The number of segments. Finding it from `index` synchronises."""
    if index is None and ptr is not None:
        count = tensor("ptr", ptr, "S + 1").shape[0] - 1
        if count < 0:
            raise ValueError("ptr must have at least one element")
        if size is not None and integer("size", size) != count:
            raise ValueError(f"size must be {count}, one less than the length of ptr, got {size}")
        return count
    if index is None or ptr is not None:
        raise ValueError("give either index or ptr")
    tensor("index", index, "N")
    if size is not None:
        return integer("size", size, 0, _MOST)
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"index must be int32 or int64, got {index.dtype}")
    if index.is_meta:
        raise ValueError("size must be given beside an index on the meta device")
    largest = int(index.max()) if index.shape[0] else -1
    raise_faults(index.device)
    if largest >= _MOST:
        raise IndexError(f"index must be below {_MOST}, got {largest}")
    return max(largest + 1, 0)


@operator("segment_index(Tensor ptr, SymInt rows, bool partial) -> Tensor")
def segment_index(ptr: Tensor, rows: int, partial: bool) -> Tensor:
    """(rows,) int32: each row's segment. With `partial`, rows outside `ptr` are -1, not a fault."""
    ptr = contiguous("ptr", ptr, "S + 1")
    index = ptr.new_empty(integer("rows", rows, 0, _MOST), dtype=torch.int32)
    _fill_index(ptr, partial, index)
    return index


def _compute(
    feats: Tensor,
    index: Tensor | None,
    ptr: Tensor | None,
    size: int,
    mode: int,
    partial: bool,
    recorded: bool,
) -> tuple[Tensor, Any]:
    feats = contiguous("feats", feats, "N", "C")
    index, ptr = optional_contiguous("index", index, "N"), optional_contiguous("ptr", ptr, "S + 1")
    dtype = feats.dtype
    if dtype in _NARROW:
        feats = feats.long()
    out, record = feats.new_empty(size, feats.shape[1]), None
    if recorded:
        record = out.new_empty((size,) if mode == MODES["mean"] else out.shape, dtype=torch.int32)
    _fill(feats, index, ptr, partial, mode, record, out)
    return out.to(dtype) if dtype in _NARROW else out, record


_ARGUMENTS = "(Tensor feats, Tensor? index, Tensor? ptr, SymInt size, int mode, bool partial)"


@operator(f"segment_reduce{_ARGUMENTS} -> Tensor")
def _reduce(
    feats: Tensor, index: Tensor | None, ptr: Tensor | None, size: int, mode: int, partial: bool
) -> Tensor:
    return _compute(feats, index, ptr, size, mode, partial, False)[0]


@operator(f"segment_reduce_recorded{_ARGUMENTS} -> (Tensor, Tensor)")
def _recorded(
    feats: Tensor, index: Tensor | None, ptr: Tensor | None, size: int, mode: int, partial: bool
) -> tuple[Tensor, Tensor]:
    """Also gives what the gradient needs: a mean's numbers of rows, or an extreme's winners."""
    return _compute(feats, index, ptr, size, mode, partial, True)


@_recorded.gradient
class _RecordedFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        feats, index, ptr, _, mode, ctx.partial = args
        out, record = (_reduce(*args), None) if mode == MODES["sum"] else _recorded(*args)
        ctx.save_for_backward(index, ptr, record)
        ctx.set_materialize_grads(False)
        ctx.rows = feats.shape[0]
        return out, record

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, ...]:
        index, ptr, record = ctx.saved_tensors
        if grad is not None:
            if index is None:
                index = segment_index(ptr, ctx.rows, ctx.partial)
            if record is None:
                grad = gather_rows(grad, index)
            else:
                grad = unpool_rows(grad, index[None], None, record, ctx.rows, False)
        return grad, None, None, None, None, None


@_reduce.gradient
class _ReduceFunction(_RecordedFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:  # type: ignore[override]
        return _RecordedFunction.forward(ctx, *args)[0]


def _mode(reduce: str) -> int:
    if not isinstance(reduce, str) or reduce not in MODES:
        raise ValueError(f"reduce must be 'sum', 'mean', 'min' or 'max', got {reduce!r}")
    return MODES[reduce]


class SegmentReduceFunction(_RecordedFunction):
    """:func:`segment_reduce` as ``apply(feats, index, ptr, size, reduce)``."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        feats: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        size: int | None = None,
        reduce: str = "sum",
    ) -> Tensor:
        args = feats, index, ptr, segment_count(index, ptr, size), _mode(reduce), False
        return _RecordedFunction.forward(ctx, *args)[0]


def reduce_segments(
    feats: Tensor,
    index: Tensor | None,
    ptr: Tensor | None,
    size: int | None,
    reduce: str,
    partial: bool = False,
) -> Tensor:
    """`segment_reduce`. With `partial`, `ptr` may leave out rows at either end."""
    return _reduce(feats, index, ptr, segment_count(index, ptr, size), _mode(reduce), partial)


def segment_extremes(
    feats: Tensor,
    index: Tensor | None,
    ptr: Tensor | None,
    size: int | None,
    reduce: str,
    partial: bool = False,
) -> tuple[Tensor, Tensor]:
    """The "min" or "max" of `reduce_segments`, and the int32 row of each, or -1 for no row."""
    if reduce not in ("min", "max"):
        raise ValueError(f"reduce must be 'min' or 'max', got {reduce!r}")
    return _recorded(feats, index, ptr, segment_count(index, ptr, size), MODES[reduce], partial)


def segment_reduce(
    feats: Tensor,
    index: Tensor | None = None,
    *,
    ptr: Tensor | None = None,
    size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The sum, mean, minimum or maximum of each segment's rows. Give either `index` or `ptr`.

    Args:
        feats: (N, C), of any floating or integer type. Half types are summed in float32. An
            integer sum wraps around, and an integer mean rounds down.
        index: (N,), int32 or int64, in any order: each row's segment. -1 leaves a row out; any
            other index outside the segments is an IndexError.
        ptr: (S + 1,), int32 or int64: segment i has rows ``ptr[i]`` to ``ptr[i + 1] - 1``. It must
            rise from 0 to N. This form needs no sort, and is faster.
        size: S. By default it is the largest index + 1, which synchronises.
        reduce: "sum", "mean", "min" or "max". NaN wins a minimum and a maximum. The whole gradient
            of a tie goes to its first row.

    Returns:
        (S, C) of `feats`' type. An empty segment is 0. Results repeat bit for bit.

    Example:
        >>> feats = torch.tensor([[1.0], [5.0], [3.0]])
        >>> segment_reduce(feats, torch.tensor([2, 0, 2]), reduce="mean")
        tensor([[5.],
                [0.],
                [2.]])
        >>> segment_reduce(feats, ptr=torch.tensor([0, 2, 3]), reduce="max")
        tensor([[5.],
                [3.]])
    """
    return _reduce(feats, index, ptr, segment_count(index, ptr, size), _mode(reduce), False)
