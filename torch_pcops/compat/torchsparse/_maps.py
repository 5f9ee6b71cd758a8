"""The output voxels and neighbour tables of torchsparse's layers.

`spacing` is the stride of a tensor, which all of its x, y and z should be multiples of.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import contiguous, optional_contiguous, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops.compat._shared.sparse_rows import stamp, unchanged
from torch_pcops.compat.torchsparse.tensor import SparseTensor
from torch_pcops.compat.torchsparse.utils import _positive
from torch_pcops.sparse._engine import (
    POINT,
    KernelMap,
    NewVoxels,
    inverse_map,
    make_geometry,
    map_between,
    map_to_new_voxels,
    output_voxels,
)

Sizes = tuple[int, ...]
ONES = (1, 1, 1)

_fill_regridded = raw("torchsparse_regrid")


@dataclass
class Route:
    """An entry of `kmaps`. Indexing gives the original's [pairs, pairs per offset, sizes].

    Pickled tensors name this class by this file.
    """

    fine: Tensor
    coarse: Tensor
    kernel_map: KernelMap
    # The spacing of `coarse` if a strided layer made it, its native form, and that layer's size.
    made: Sizes | None = None
    native: NewVoxels | None = None
    size: Sizes = ()
    # `fine` as the engine takes it, if its voxels may repeat.
    twins: Tensor | None = None
    # Whether it was found on the way up, and so may end at other voxels than a layer would make.
    upward: bool = False
    back: KernelMap | None = None

    def __post_init__(self) -> None:
        self.stamps = stamp(self.fine), stamp(self.coarse)

    def is_current(self) -> bool:
        return unchanged(self.stamps, self.fine, self.coarse)

    def way_back(self) -> KernelMap:
        if self.back is None:
            self.back = inverse_map(self.kernel_map, self.twins)
        return self.back

    def __getitem__(self, index: int) -> Any:
        table = self.kernel_map.table
        found = table >= 0
        pairs = torch.stack([table[found].long(), found.nonzero()[:, 1]], 1)
        return [pairs, found.sum(1), (len(self.fine), len(self.coarse))][index]

    def __reduce__(self) -> tuple[Any, ...]:
        """A tensor's version does not survive a copy, so a current route is stamped anew."""
        state = {"twins": self.twins, "upward": self.upward}
        stale = {} if self.is_current() else {"stamps": None}
        return Route, (self.fine, self.coarse, self.kernel_map), state | stale


def checked_coords(coords: Any) -> Tensor:
    if tensor("coords", coords, "N", "4").shape[1] != 4:
        raise ValueError(f"coords must have shape (N, 4), got {tuple(coords.shape)}")
    if coords.dtype is not torch.int32:
        raise TypeError(f"coords must be int32, got {coords.dtype}")
    if coords.is_meta:
        raise ValueError("coords must hold values, on the CPU or a CUDA device, got a meta tensor")
    return coords


def times(a: Sizes, b: Sizes) -> Sizes:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


def _cells(coords: Tensor, spacing: Sizes) -> Tensor:
    """Native coordinates: the batch index first, and the others in units of `spacing`."""
    cells = checked_coords(coords).roll(1, 1)
    for axis, step in enumerate(spacing, 1):
        if step != 1:
            cells[:, axis].floor_divide_(step)
    return cells


@operator(
    "legacy_regrid(Tensor cells, Tensor? table, Tensor? kept, int[] steps) -> (Tensor, Tensor)"
)
def _regrid(
    cells: Tensor, table: Tensor | None, kept: Tensor | None, steps: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Undoes `_cells` for the rows in `kept`, and puts x fastest among their table's offsets.

    `steps` is the spacing, then the kernel's size.
    """
    cells, kept = contiguous("cells", cells, "N", "4"), optional_contiguous("kept", kept, "M")
    table, rows = (
        optional_contiguous("table", table, "K", "N"),
        (cells if kept is None else kept).shape[0],
    )
    coords = cells.new_empty(rows, 4)
    reordered = cells.new_empty(0 if table is None else table.shape[0], rows)
    _fill_regridded(cells, table, kept, steps, coords, None if table is None else reordered)
    return coords, reordered


def _lowest_cell(batch_first: Tensor, stride: Sizes, halo: Sizes) -> Tensor | None:
    """The first output cell that is not below the inputs, if they can produce any that is."""
    if not len(batch_first):
        return None
    _, *low = batch_first.amin(0).tolist()
    if all((x - 1) % step >= far for x, step, far in zip(low, stride, halo, strict=True)):
        return None
    return batch_first.new_tensor([0, *(-(-x // s) for x, s in zip(low, stride, strict=True))])


def _rows_from(cells: Tensor, lowest: Tensor | None) -> Tensor | None:
    if lowest is None:
        return None
    # A row's four flags are one word, which is quicker to test than to reduce.
    return (cells < lowest).view(torch.int32).logical_not().view(-1).nonzero().view(-1)


def _tiles(kernel_size: Sizes, stride: Sizes) -> bool:
    return all(step in (1, size) for step, size in zip(stride, kernel_size, strict=True))


def downsample(coords: Tensor, stride: Sizes, kernel_size: Sizes, spacing: Sizes) -> Tensor:
    coarse = _positive("stride times tensor_stride", times(stride, spacing))
    if _tiles(kernel_size, stride):
        cells, lowest = output_voxels(_cells(coords, coarse), POINT, False), None
    else:
        # The outputs are input + offset, so an even kernel writes the mirror of what it reads.
        fine, before = _cells(coords, ONES), times(tuple(n // 2 for n in kernel_size), spacing)
        lowest = _lowest_cell(fine, coarse, before)
        cells = output_voxels(fine, (*kernel_size, *coarse, *before, *spacing), False)
    return _regrid(cells, None, _rows_from(cells, lowest), (*coarse, *ONES))[0]


def _search(
    fine: Tensor, coarse: Tensor, kernel_size: Sizes, spacing: Sizes, twins: bool = True
) -> Route:
    """The route between any two sets of voxels, whose offsets lie `spacing` apart."""
    # The table's last column runs fastest: x for an odd volume, z for an even one.
    odd = math.prod(kernel_size) % 2 == 1
    if odd:
        kernel_size, spacing = kernel_size[::-1], spacing[::-1]

    def batch_first(coords: Tensor) -> Tensor:
        return checked_coords(coords).flip(1) if odd else _cells(coords, ONES)

    before = times(tuple((size - 1) // 2 for size in kernel_size), spacing)
    queries = None if coarse is fine else batch_first(coarse)
    window = *kernel_size, *ONES, *before, *spacing
    inputs = batch_first(fine)
    kernel_map = map_between(inputs, queries, window, False, duplicates=twins)
    return Route(fine, coarse, kernel_map, twins=inputs if twins else None)


def _maker(x: SparseTensor) -> Route | None:
    """The strided layer's route that made the voxels of `x`. Without one, they may repeat."""
    made = (r for r in x.kmaps.values() if r.coarse is x.coords and r.made == x.stride)
    return next((route for route in made if route.is_current()), None)


def _native_voxels(x: SparseTensor, kernel_size: Sizes) -> tuple[Tensor, Sequence[int]] | None:
    """The voxels of `x`, if they are known to lie on the grid of its stride, and any counts of the
    levels that layers of this size make from them.
    """
    maker = _maker(x)
    if maker is None and x.stride != ONES:
        return None
    if maker is None or maker.native is None:
        return _cells(x.coords, x.stride), ()
    return maker.native.coords, maker.native.later_counts if maker.size == kernel_size else ()


def _stride_down(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes, spacing: Sizes, dilation: Sizes
) -> Route:
    """Most layers make the voxels that a native one does, which finds their table on the way."""
    tiles, twins = _tiles(kernel_size, stride), _maker(x) is None
    if tiles:
        native = kernel_size == stride and max(stride) == 2
    else:
        native = math.prod(kernel_size) % 2 == 1
    known = _native_voxels(x, kernel_size) if native and dilation == ONES else None
    if known is None:
        coarse = downsample(x.coords, stride, kernel_size, spacing)
        return _search(x.coords, coarse, kernel_size, times(spacing, dilation), twins)

    fine, counts = known
    halo = tuple(size // 2 for size in kernel_size)
    lowest = None if tiles else _lowest_cell(fine, stride, halo)
    found = map_to_new_voxels(fine, make_geometry(kernel_size, stride), counts, duplicates=twins)
    cells, steps = found.coords, (*times(stride, spacing), *kernel_size)
    if tiles:
        coarse = _regrid(cells, None, None, steps)[0]
        return Route(x.coords, coarse, found.kernel_map, native=found, size=kernel_size)
    coarse, table = _regrid(cells, found.kernel_map.table, _rows_from(cells, lowest), steps)
    return Route(x.coords, coarse, KernelMap(table, len(fine)), twins=fine if twins else None)


def route_down(x: SparseTensor, kernel_size: Sizes, stride: Sizes, dilation: Sizes) -> Route:
    key = x.stride, kernel_size, stride, dilation
    route = x.kmaps.get(key)
    # Tensors that share a cache can hold different voxels at one stride.
    if route is not None and route.fine is x.coords and route.is_current() and not route.upward:
        return route
    spacing = _positive("the input's stride", x.stride)
    if stride == ONES:
        route = _search(
            x.coords, x.coords, kernel_size, times(spacing, dilation), _maker(x) is None
        )
    else:
        route = _stride_down(x, kernel_size, stride, spacing, dilation)
        route.made = times(stride, spacing)
    x.kmaps[key] = route
    return route


def route_up(
    x: SparseTensor, spacing: Sizes, kernel_size: Sizes, stride: Sizes, dilation: Sizes
) -> Route:
    key = spacing, kernel_size, stride, dilation
    route = x.kmaps.get(key)
    if route is not None and route.coarse is x.coords and route.is_current():
        return route
    fine = x.cmaps.get(spacing) if route is None else route.fine
    if fine is None or times(spacing, stride) != x.stride:
        raise ValueError(
            f"a transposed convolution of stride {stride} returns to the voxels that its input "
            f"came down from, but this input, of stride {x.stride}, has no such level in its cmaps"
        )
    fine = fine.to(checked_coords(x.coords).device)
    route = x.kmaps[key] = _search(fine, x.coords, kernel_size, times(spacing, dilation))
    route.upward = True
    return route
