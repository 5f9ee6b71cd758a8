"""torch_scatter's softmax, logarithmic sums and standard deviation, in float32 or wider."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import number
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.reduce import wide_type
from torch_pcops._ops.rows.segments import reduce_segments
from torch_pcops._ops.rows.softmax import segment_softmax
from torch_pcops.compat.torch_scatter._layout import scattering
from torch_pcops.compat.torch_scatter._scatter import counts

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def _check_floating(name: str, src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"{name}: src must be of a floating type, got {src.dtype}")


def _exponential_sums(rows: Tensor, index: Tensor, segments: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each segment's peak, the rows less their peak, and the sums of those exponentiated."""
    rows = rows.to(wide_type(rows))
    peaks = reduce_segments(rows.detach(), index, None, segments, "max").nan_to_num(0, 0, 0)
    lowered = (rows - gather_rows(peaks, index)).masked_fill(index[:, None] < 0, 0)
    return peaks, lowered, reduce_segments(lowered.exp(), index, None, segments, "sum")


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    layout, index, size = scattering(src, index, dim, None, dim_size)
    _check_floating("scatter_softmax", src)
    shares = segment_softmax(layout.rows(src), index, size=layout.batches * size)
    return layout.restored(shares, src.shape[layout.dim])


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    layout, index, size = scattering(src, index, dim, None, dim_size)
    _check_floating("scatter_log_softmax", src)
    _, lowered, sums = _exponential_sums(layout.rows(src), index, layout.batches * size)
    logs = lowered - gather_rows((sums + number("eps", eps)).log(), index)
    return layout.restored(logs.to(src.dtype), src.shape[layout.dim])


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """What `out` holds is one more term. A segment with no term above -inf is 0, or keeps `out`."""
    layout, index, size = scattering(src, index, dim, out, dim_size)
    _check_floating("scatter_logsumexp", src)
    peaks, _, sums = _exponential_sums(layout.rows(src), index, layout.batches * size)
    empty = sums == 0
    logs = (sums.masked_fill(empty, 1) + number("eps", eps)).log() + peaks
    if out is None:
        return layout.restored(logs.masked_fill(empty, 0).to(src.dtype), size)
    held = layout.rows(out).clone()
    return out.copy_(layout.restored(torch.where(empty, held, torch.logaddexp(held, logs)), size))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The divisor has the original's 1e-6 added. `out` gains the sums of squared deviations."""
    layout, index, size = scattering(src, index, dim, out, dim_size)
    rows, segments = layout.rows(src).to(wide_type(src)), layout.batches * size
    deviations = rows - gather_rows(reduce_segments(rows, index, None, segments, "mean"), index)
    squares = reduce_segments(deviations.square(), index, None, segments, "sum")
    if out is not None:
        _check_floating("scatter_std with out", src)
        squares = layout.rows(out.add_(layout.restored(squares, size)))
    divisors = (counts(index, segments) - int(unbiased)).clamp_(min=1).to(rows.dtype) + 1e-6
    # The root has no derivative at 0, where a segment is constant or has one element.
    flat = squares == 0
    spread = (squares.masked_fill(flat, 1) / divisors).sqrt().masked_fill(flat, 0)
    return layout.restored(spread.to(src.dtype) if src.is_floating_point() else spread, size)
