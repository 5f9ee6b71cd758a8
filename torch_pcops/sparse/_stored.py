"""The stored form of a sparse tensor's levels and maps. Pickles and exported programs hold it."""

import json

from torch import Tensor

from torch_pcops.sparse._levels import CachedMap, Level, MapCache
from torch_pcops.sparse._map import KernelMap


def pack(level: Level, cache: MapCache) -> tuple[list[Tensor], list[KernelMap], str]:
    """Every level's coordinates, every map, and a text that says how they connect."""
    numbers: dict[Level, int] = {}
    level_rows = []

    def number(last: Level) -> int:
        for level in reversed(last.lineage()):
            if level not in numbers:
                parent = None if level.parent is None else numbers[level.parent]
                numbers[level] = len(numbers)
                # An exported program compares this text, so the first release's must not change.
                grid = level.shape, level.batch_size
                level_rows.append(
                    (level.stride, level.path, parent, *(() if grid == (None, None) else grid))
                )
        return numbers[last]

    own = number(level)
    kept = [(key, entry) for key, entry in sorted(cache.items()) if entry.is_current()]
    map_rows = [(key, number(entry.source), number(entry.target)) for key, entry in kept]
    layout = json.dumps((own, level_rows, map_rows))
    return [level.coords for level in numbers], [entry.kernel_map for _, entry in kept], layout


def unpack(coords: list[Tensor], maps: list[KernelMap], layout: str) -> tuple[Level, MapCache]:
    own, level_rows, map_rows = json.loads(layout)
    levels: list[Level] = []
    for voxels, (stride, path, number, *grid) in zip(coords, level_rows, strict=True):
        shape, batch_size = grid or (None, None)
        parent = None if number is None else levels[number]
        levels.append(
            Level(voxels, tuple(stride), path, parent, shape and tuple(shape), batch_size)
        )
    return levels[own], {
        key: CachedMap(levels[source], levels[target], kernel_map)
        for kernel_map, (key, source, target) in zip(maps, map_rows, strict=True)
    }
