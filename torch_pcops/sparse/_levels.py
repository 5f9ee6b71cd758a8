"""The voxels of a sparse tensor, and the cache of maps that derived tensors share.

The cache is only a memo. An entry counts for the very level it was built from, and only while
neither end's coordinates have been written to. Levels never refer to the cache, so there is no
reference cycle to keep GPU memory alive.
"""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops.sparse._map import KernelMap

Stride = tuple[float, float, float]


class Level:
    """A set of voxels, with the level that it was made from by the layers named in `path`."""

    def __init__(
        self, coords: Tensor, stride: Stride, path: str = "", parent: "Level | None" = None
    ) -> None:
        self.coords = coords
        self.stride = stride
        self.path = path
        self.parent = parent
        self._counted: tuple[str, int, Sequence[int]] | None = None

    def keep_counts(self, key: str, counts: Sequence[int]) -> None:
        """Notes the sizes of the levels that the layer `key`, applied again and again, makes."""
        self._counted = key, _version(self.coords), counts

    def counts(self, key: str) -> Sequence[int]:
        """What `keep_counts` noted for this layer and these very voxels, if anything."""
        counted = self._counted
        return counted[2] if counted and counted[:2] == (key, _version(self.coords)) else ()


def _has_version(coords: Any) -> bool:
    return isinstance(coords, Tensor) and not coords.is_inference()


def _version(coords: Tensor) -> int:
    return coords._version if _has_version(coords) else 0


class Route:
    """A cached map from one level to another."""

    def __init__(self, source: Level, target: Level, kernel_map: KernelMap) -> None:
        self.source = source
        self.target = target
        self.kernel_map = kernel_map
        self._watched: list[tuple[Tensor, int]] | None = None
        if not is_compiling():
            ends = [source.coords] if source is target else [source.coords, target.coords]
            self._watched = [(coords, coords._version) for coords in ends if _has_version(coords)]

    def is_current(self) -> bool:
        if is_compiling():
            return True
        if self._watched is None:
            return False
        for coords, version in self._watched:  # noqa: SIM110  (a generator takes twice as long)
            if coords._version != version:
                return False
        return True


Routes = dict[str, Route]


def pack(level: Level, routes: Routes) -> tuple[list[Tensor], list[KernelMap], str]:
    """Every level's coordinates, every map, and a text that says how they connect."""
    numbers: dict[Level, int] = {}
    level_rows = []

    def number(level: Level) -> int:
        if level not in numbers:
            parent = None if level.parent is None else number(level.parent)
            numbers[level] = len(numbers)
            level_rows.append((level.stride, level.path, parent))
        return numbers[level]

    own = number(level)
    kept = [(key, route) for key, route in sorted(routes.items()) if route.is_current()]
    route_rows = [(key, number(route.source), number(route.target)) for key, route in kept]
    layout = json.dumps((own, level_rows, route_rows))
    return [level.coords for level in numbers], [route.kernel_map for _, route in kept], layout


def unpack(coords: list[Tensor], maps: list[KernelMap], layout: str) -> tuple[Level, Routes]:
    own, level_rows, route_rows = json.loads(layout)
    levels: list[Level] = []
    for voxels, (stride, path, parent) in zip(coords, level_rows, strict=True):
        levels.append(
            Level(voxels, tuple(stride), path, None if parent is None else levels[parent])
        )
    return levels[own], {
        key: Route(levels[source], levels[target], kernel_map)
        for kernel_map, (key, source, target) in zip(maps, route_rows, strict=True)
    }
