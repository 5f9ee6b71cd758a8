"""The voxels of a sparse tensor, and the cache of maps that derived tensors share.

The cache is only a memo. An entry counts for the very level it was built from, and only while
neither end's coordinates have been written to; the rules of `_kept` hold too. Levels never refer to
the cache, so there is no reference cycle to keep GPU memory alive.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_pcops._core.operator import fault_count
from torch_pcops._core.torch_internals import traced_is_current, traced_writes, version
from torch_pcops.sparse._geometry import Geometry, Triple
from torch_pcops.sparse._map import KernelMap

Stride = tuple[float, float, float]


def _is_finer(a: Stride, b: Stride) -> bool:
    return a != b and a[0] <= b[0] and a[1] <= b[1] and a[2] <= b[2]


class Level:
    """A set of voxels, with the level that it was made from by the layers named in `path`.

    `shape` is its grid, if bounded. `batch_size` is set where the last clouds may have no voxels.

    In a CUDA graph a level is padded: only its first `live` rows are voxels. The others hold -1,
    their features are finite, and their gradients are 0.
    """

    live: Tensor | None = None
    clouds_counted = False  # whether a layer has relied on a padded first level's `batch_size`

    def __init__(
        self,
        coords: Tensor,
        stride: Stride,
        path: str = "",
        parent: "Level | None" = None,
        shape: Triple | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.coords, self.stride, self.path, self.parent = coords, stride, path, parent
        self.shape, self.batch_size = shape, batch_size
        self._counted: tuple[str, int, Sequence[int]] | None = None

    def lineage(self) -> list["Level"]:
        """This level, its parent, and so on."""
        levels = [self]
        while (parent := levels[-1].parent) is not None:
            levels.append(parent)
        return levels

    def child(self, coords: Tensor, stride: Stride, step: str, shape: Triple | None) -> "Level":
        return Level(coords, stride, self.path + step, self, shape, self.batch_size)

    def successor(self, coords: Tensor, step: str) -> "Level":
        """Other voxels in this level's place. They keep the way up, which leads to finer levels
        only. Their path does not grow, so a loop overwrites its cached maps instead of adding more.
        """
        parent = self.parent
        while parent is not None and not _is_finer(parent.stride, self.stride):
            parent = parent.parent
        path = f"{'' if parent is None else parent.path}{step}{self.stride}"
        return Level(coords, self.stride, path, parent, self.shape, self.batch_size)

    def count_clouds(self) -> int:
        """The clouds of the batch, also those that have lost their voxels. Synchronises."""
        if self.live is not None:
            first = self.lineage()[-1]
            first.clouds_counted = True
            return first.batch_size or 0
        ends = [self] if self.parent is None else [self, self.lineage()[-1]]
        spans = [torch.stack(end.coords[:, 0].aminmax()) for end in ends if end.coords.shape[0] > 0]
        found = torch.cat(spans).tolist() if spans else []
        if found and found[0] < 0:
            raise ValueError(f"the batch indices of x must not be negative, got {found[0]}")
        return max([self.batch_size or 0, *(index + 1 for index in found)])

    def padding(self) -> Tensor:
        """(N, 1) bool: the rows of a padded level that are no voxels."""
        assert self.live is not None
        return torch.arange(self.coords.shape[0], device=self.live.device)[:, None] >= self.live

    def keep_counts(self, key: str, counts: Sequence[int]) -> None:
        """Notes the sizes of the levels that the layer `key`, applied again and again, makes."""
        self._counted = key, version(self.coords), counts

    def counts(self, key: str) -> Sequence[int]:
        """What `keep_counts` noted for this layer and these very voxels, if anything."""
        counted = self._counted
        return counted[2] if counted and counted[:2] == (key, version(self.coords)) else ()


class CachedMap:
    """A cached map from one level to another."""

    geometry: Geometry | None = None  # of the layer, unless that was told its output voxels

    def __init__(self, source: Level, target: Level, kernel_map: KernelMap) -> None:
        self.source = source
        self.target = target
        self.kernel_map = kernel_map
        self._traced = is_dynamo_compiling()
        self._stamp = self._writes() if self._traced else self._state()

    def is_current(self) -> bool:
        if not is_dynamo_compiling():
            return self.current
        return traced_is_current(self) and self._writes() == (
            self._stamp if self._traced else (0, 0)
        )

    @property
    def current(self) -> bool:
        return not self._traced and self._stamp == self._state()

    def _state(self) -> tuple[int, ...]:
        coords = self.source.coords
        first = version(coords)
        second = first if self.source is self.target else version(self.target.coords)
        return first, second, fault_count() if getattr(coords, "is_cuda", False) else 0

    def _writes(self) -> tuple[int, ...]:
        return traced_writes(self.source.coords), traced_writes(self.target.coords)


MapCache = dict[str, CachedMap]
