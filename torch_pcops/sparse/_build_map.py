"""Builds kernel maps from coordinates. It keeps no state: each caller has its own cache policy."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_pcops._core.operator import is_eager
from torch_pcops.sparse._coords import (
    POINT,
    check_voxels,
    count_voxels,
    link_counted_voxels,
    link_voxels,
    padded_table,
    voxel_table,
)
from torch_pcops.sparse._geometry import Geometry
from torch_pcops.sparse._map import KernelMap, map_with_reverse
from torch_pcops.sparse._twins import FirstRowMap, TwinMap

# A layer that tiles the grid is mostly the first of several. Counting their voxels together spares
# all but one of them a wait for the GPU.
_LEVELS_COUNTED = 4


class NewVoxels(NamedTuple):
    coords: Tensor
    kernel_map: KernelMap
    # How many voxels the same layer makes from these, from those, and so on, as far as is known.
    later_counts: Sequence[int]


def _is_centred(window: Sequence[int]) -> bool:
    axes = zip(window[:3], window[6:9], window[9:], strict=True)
    return all(size % 2 == 1 and padding == step * (size // 2) for size, padding, step in axes)


def _centre(window: Sequence[int]) -> int | None:
    """The offset that does not move, at stride 1."""
    centre = 0
    for size, padding, step in zip(window[:3], window[6:9], window[9:], strict=True):
        if padding % step != 0 or padding // step >= size:
            return None
        centre = centre * size + padding // step
    return centre


def map_between(
    inputs: Tensor,
    outputs: Tensor | None,
    window: Sequence[int],
    check_outputs: bool = True,
    *,
    duplicates: bool = False,
    lives: tuple[Tensor | None, Tensor | None] | None = None,
) -> KernelMap:
    """The map by which the voxels `outputs` read `inputs` through a :attr:`Geometry.window`.

    None stands for the inputs themselves, at stride 1. Unless they are checked, outputs may repeat
    or lie beyond the limits. With `duplicates` both may repeat, by the rule of `_twins`. With
    `lives` both are padded, and those count their voxels.
    """
    symmetric = outputs is None and _is_centred(window)
    if lives is not None:
        queries = inputs if outputs is None else outputs
        table = padded_table(inputs, lives[0], queries, lives[1], window)
        return KernelMap(table, inputs.shape[0], symmetric=symmetric)
    if not duplicates:
        table = voxel_table(inputs, outputs, window, check_outputs)
        return KernelMap(table, inputs.shape[0], symmetric=symmetric)
    table = voxel_table(inputs, outputs, window, False, True)
    if outputs is None:
        return TwinMap(table, inputs.shape[0], inputs, _centre(window), symmetric)
    return TwinMap(table, inputs.shape[0], outputs)


def _count_levels(coords: Tensor, geometry: Geometry, shape: Sequence[int]) -> list[int]:
    levels = _LEVELS_COUNTED if coords.is_cuda and geometry.tiles else 1
    shapes = list(shape)
    for _ in range(levels - 1 if shape else 0):
        shapes += geometry.output_shape(shapes[-3:])
    return count_voxels(coords, geometry.window, geometry.transposed, levels, shapes)


def map_to_new_voxels(
    coords: Tensor,
    geometry: Geometry,
    counts: Sequence[int] = (),
    *,
    shape: Sequence[int] | None = None,
    duplicates: bool = False,
) -> NewVoxels:
    """The sorted output voxels of a strided or generative layer, and its map.

    Counting them synchronises, unless `counts` is the `later_counts` that came with `coords`.
    Outputs outside a grid of `shape` are dropped, and the later counts are for the grids that
    :meth:`Geometry.output_shape` makes of it. With `duplicates` a voxel is its first row.
    """
    coords, shape = coords.contiguous(), () if shape is None else tuple(shape)
    layer = coords, geometry.window, geometry.transposed, True
    if not (duplicates or geometry.uses_every_input):
        check_voxels(coords)
    if is_eager(coords):
        counts = counts or _count_levels(coords, geometry, shape)
        voxels, table, reverse = link_counted_voxels(*layer, counts[0], shape, duplicates)
    else:
        voxels, table, reverse = link_voxels(*layer, shape, duplicates)
    if duplicates:
        return NewVoxels(voxels, FirstRowMap(table, reverse, coords), counts[1:])
    return NewVoxels(voxels, map_with_reverse(table, reverse), counts[1:])


def map_to_cells(
    coords: Tensor, geometry: Geometry, shape: Sequence[int] | None
) -> tuple[Tensor, KernelMap]:
    """The output voxels of a window that tiles the grid, and a map of one offset by which each
    input reads its output. Its size does not grow with the window, but it has no transpose.
    """
    check_voxels(coords)
    padding, stride = coords.new_tensor([(0, *geometry.padding), (1, *geometry.stride)])
    voxels, _, cells = link_voxels((coords + padding) // stride, POINT, False, False, shape or ())
    return voxels, KernelMap(cells, voxels.shape[0])


def output_voxels(coords: Tensor, window: Sequence[int], transposed: bool) -> Tensor:
    """The sorted output voxels alone, of rows that may repeat."""
    return link_voxels(coords, window, transposed, False)[0]
