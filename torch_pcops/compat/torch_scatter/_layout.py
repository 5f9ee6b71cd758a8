"""Brings a tensor of any rank, with an index along any dimension, to (rows, channels) and back.

The dimensions along which the index is the same become channels. Those along which it varies become
batches, which lie end to end with their own ranges of segments.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer
from torch_pcops._ops.rows.segments import segment_count, segment_index

_OUT_OF_RANGE = -2  # as an index and as an offset


def check_tensors(src: Any, name: str, index: Any) -> None:
    for label, value in (("src", src), (name, index)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{label} must be a tensor, got {type(value).__name__}")
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be int32 or int64, got {index.dtype}")
    if index.dim() > src.dim() or src.dim() == 0:
        raise ValueError(f"src must have a dimension and no fewer than {name}, got {src.dim()}")


def last_dimension(src: Tensor, name: str, index: Tensor) -> int:
    """The dimension along which the segment functions work."""
    check_tensors(src, name, index)
    if index.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return index.dim() - 1


def aligned(index: Tensor, rank: int, dim: int) -> Tensor:
    """`index` with `rank` dimensions: a vector lies along `dim`, anything else at the front."""
    leading = (1,) * dim if index.dim() == 1 else ()
    return index.reshape(*leading, *index.shape, *(1,) * (rank - len(leading) - index.dim()))


def _mismatch(name: str, index: Tensor, src: Tensor, dim: int) -> ValueError:
    return ValueError(
        f"{name} of shape {tuple(index.shape)} does not broadcast to src of shape "
        f"{tuple(src.shape)} along dimension {dim}"
    )


class Layout:
    """For tensors shaped like `src`, but for their length along `dim`."""

    def __init__(self, src: Tensor, name: str, index: Tensor, dim: int) -> None:
        self.src, self.dim, self.batches = src, dim, 1
        self.plain = dim == 0 and src.dim() == 2 and index.dim() == 1
        if index.dim() == 1:
            varying, self.lines = [], index
        else:
            spread = aligned(index, src.dim(), dim)
            if any(d != dim and n not in (1, src.shape[d]) for d, n in enumerate(spread.shape)):
                raise _mismatch(name, index, src, dim)
            same = [
                d != dim and (n == 1 or (n > 1 and spread.stride(d) == 0))
                for d, n in enumerate(spread.shape)
            ]
            varying = [d for d in range(src.dim()) if d != dim and not same[d]]
            self.batches = math.prod([src.shape[d] for d in varying])
            lines = spread.movedim(dim, -1)[
                tuple(0 if x else slice(None) for d, x in enumerate(same) if d != dim)
            ]
            # One line of the index for each batch, or a vector if there is one batch.
            self.lines = lines.reshape(self.batches, spread.shape[dim]) if varying else lines
        if not self.plain:
            shared = [d for d in range(src.dim()) if d != dim and d not in varying]
            self.order = [*varying, dim, *shared]
            self.channels = math.prod([src.shape[d] for d in shared])

    def shape(self, length: int) -> list[int]:
        return [length if d == self.dim else n for d, n in enumerate(self.src.shape)]

    def rows(self, x: Tensor) -> Tensor:
        if self.plain:
            return x
        return x.permute(self.order).reshape(self.batches * x.shape[self.dim], self.channels)

    def restored(self, rows: Tensor, length: int) -> Tensor:
        if self.plain:
            return rows
        shape, back = self.shape(length), [self.order.index(d) for d in range(len(self.order))]
        return rows.view([shape[d] for d in self.order]).permute(back).contiguous()

    def positions(self, winners: Tensor, size: int) -> Tensor:
        """Rows as places along `dim`. No row becomes the length of `src`."""
        length = self.src.shape[self.dim]
        places = winners.long()
        if self.lines.dim() > 1:
            places %= max(length, 1)
        return self.restored(places.masked_fill_(winners < 0, length), size)

    def _through_batches(self, count: int, limit: int, none: int) -> Tensor:
        """The lines end to end, each `count` above the last. Values run to below `limit`."""
        lines = self.lines.long()
        firsts = torch.arange(self.batches, device=lines.device)[:, None] * count
        bad = torch.where(lines == -1, none, _OUT_OF_RANGE)
        return torch.where((lines >= 0) & (lines < limit), lines + firsts, bad).flatten()

    def index(self, size: int) -> Tensor:
        """The lines as one index into all batches' segments, `size` for each."""
        return self.lines if self.lines.dim() == 1 else self._through_batches(size, size, -1)

    def index_of_offsets(self, length: int) -> Tensor:
        """The same for lines of offsets into `length` rows. Rows outside them get -1."""
        if self.lines.dim() == 1:
            return segment_index(self.lines, length, True)
        if self.batches == 0:
            return self.lines.flatten()
        # End to end, the offsets have one more segment between two batches.
        offsets, width = (
            self._through_batches(length, length + 1, _OUT_OF_RANGE),
            self.lines.shape[1],
        )
        index = segment_index(offsets, self.batches * length, True)
        return torch.where(index % width == width - 1, -1, index - index // width)

    def check_out(self, out: Any, length: int | None = None) -> int:
        """The length of `out` along `dim`, which must be `length` if that is given."""
        if not isinstance(out, Tensor):
            raise TypeError(f"out must be a tensor, got {type(out).__name__}")
        if out.dtype != self.src.dtype:
            raise TypeError(f"out must be {self.src.dtype} like src, got {out.dtype}")
        if out.device != self.src.device:
            raise ValueError(f"out must be on {self.src.device} like src, got {out.device}")
        if length is None:
            length = out.shape[self.dim] if out.dim() > self.dim else 0
        if list(out.shape) != self.shape(length):
            raise ValueError(
                f"out must have shape {tuple(self.shape(length))}, got {tuple(out.shape)}"
            )
        return length


def scattering(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> tuple[Layout, Tensor, int]:
    """The layout of a scatter, its index over all rows, and its number of segments in a batch."""
    check_tensors(src, "index", index)
    dim = integer("dim", dim, -src.dim(), src.dim() - 1) % src.dim()
    layout, length = Layout(src, "index", index, dim), src.shape[dim]
    if layout.lines.shape[-1] != length:
        if layout.lines.shape[-1] != 1:
            raise _mismatch("index", index, src, dim)
        layout.lines = layout.lines.expand(*layout.lines.shape[:-1], length)
    size = None if dim_size is None else integer("dim_size", dim_size)
    if out is not None:
        size = layout.check_out(out, size)
    elif size is None:
        size = segment_count(layout.lines.flatten(), None, None)
    return layout, layout.index(size), size
