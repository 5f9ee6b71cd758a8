"""Builds kernel maps from coordinates. It keeps no state: each caller has its own cache policy."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_pcops._core.operator import is_eager
from torch_pcops.sparse._coords import (
    check_voxels,
    count_voxels,
    link_counted_voxels,
    link_voxels,
    voxel_table,
)
from torch_pcops.sparse._geometry import Geometry
from torch_pcops.sparse._map import KernelMap, map_with_reverse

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


def map_between(
    inputs: Tensor, outputs: Tensor | None, window: Sequence[int], check_outputs: bool = True
) -> KernelMap:
    """The map by which the voxels `outputs` read `inputs` through a :attr:`Geometry.window`.

    None stands for the inputs themselves, at stride 1. Unless they are checked, outputs may repeat
    or lie beyond the limits.
    """
    table = voxel_table(inputs, outputs, window, check_outputs)
    return KernelMap(table, inputs.shape[0], symmetric=outputs is None and _is_centred(window))


def map_to_new_voxels(coords: Tensor, geometry: Geometry, counts: Sequence[int] = ()) -> NewVoxels:
    """The sorted output voxels of a strided or generative layer, and its map.

    Counting them synchronises, unless `counts` is the `later_counts` that came with `coords`.
    """
    coords, window, transposed = coords.contiguous(), geometry.window, geometry.transposed
    if not geometry.uses_every_input:
        check_voxels(coords)
    if is_eager(coords):
        levels = _LEVELS_COUNTED if coords.is_cuda and geometry.tiles else 1
        counts = counts or count_voxels(coords, window, transposed, levels)
        voxels, table, reverse = link_counted_voxels(coords, window, transposed, True, counts[0])
    else:
        voxels, table, reverse = link_voxels(coords, window, transposed, True)
    return NewVoxels(voxels, map_with_reverse(table, reverse), counts[1:])


def output_voxels(coords: Tensor, window: Sequence[int], transposed: bool) -> Tensor:
    """The sorted output voxels alone, of rows that may repeat."""
    return link_voxels(coords, window, transposed, False)[0]
