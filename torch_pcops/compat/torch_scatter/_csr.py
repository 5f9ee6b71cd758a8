"""torch_scatter's functions for offsets, along their last dimension. They overwrite `out`."""

import torch
from torch import Tensor

from torch_pcops._core.faults import raise_faults
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.segments import reduce_segments, segment_extremes
from torch_pcops.compat.torch_scatter._layout import Layout, last_dimension


def native_name(reduce: str) -> str:
    if reduce not in ("sum", "add", "mean", "min", "max"):
        raise ValueError(f"reduce must be 'sum', 'add', 'mean', 'min' or 'max', got {reduce!r}")
    return "sum" if reduce == "add" else reduce


def _layout(src: Tensor, indptr: Tensor) -> tuple[Layout, int]:
    """The layout, and the number of segments in a batch."""
    dim = last_dimension(src, "indptr", indptr)
    if indptr.shape[-1] == 0:
        indptr = indptr.new_zeros(*indptr.shape[:-1], 1)
    return Layout(src, "indptr", indptr, dim), indptr.shape[-1] - 1


def _segments(
    layout: Layout, size: int, out: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, int | None]:
    """The native ops' feats, index, ptr and size."""
    if out is not None:
        layout.check_out(out, size)
    rows = layout.rows(layout.src)
    if layout.lines.dim() == 1:
        return rows, None, layout.lines, None
    return rows, layout.index_of_offsets(layout.src.shape[layout.dim]), None, layout.batches * size


def _extremes(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str
) -> tuple[Tensor, Tensor]:
    layout, size = _layout(src, indptr)
    rows, winners = segment_extremes(*_segments(layout, size, out), reduce, True)
    values = layout.restored(rows, size)
    return values if out is None else out.copy_(values), layout.positions(winners, size)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the elements between adjacent offsets. Those outside all offsets are left out."""
    layout, size = _layout(src, indptr)
    rows = reduce_segments(*_segments(layout, size, out), native_name(reduce), True)
    values = layout.restored(rows, size)
    return values if out is None else out.copy_(values)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


segment_add_csr = segment_sum_csr


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extremes(src, indptr, out, "min")


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extremes(src, indptr, out, "max")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each segment of `src`, once for each of its elements. Without `out` this synchronises."""
    layout, size = _layout(src, indptr)
    if src.shape[layout.dim] != size:
        raise ValueError(f"src must have {size} segments like indptr, got {src.shape[layout.dim]}")
    if out is not None:
        length = layout.check_out(out)
    else:
        length = max(int(layout.lines[..., -1].max()), 0) if layout.lines.numel() else 0
        raise_faults(indptr.device)
    index = layout.index_of_offsets(length)
    rows = gather_rows(layout.rows(src), index)
    if out is None:
        return layout.restored(rows, length)
    return out.copy_(
        layout.restored(torch.where(index[:, None] < 0, layout.rows(out), rows), length)
    )
