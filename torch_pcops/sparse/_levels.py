"""The voxels of a sparse tensor, and the cache of maps that derived tensors share.

The cache is only a memo. An entry counts for the very level it was built from, and only while
neither end's coordinates have been written to. Levels never refer to the cache, so there is no
reference cycle to keep GPU memory alive.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops._core.torch_internals import version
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
        self._counted = key, version(self.coords), counts

    def counts(self, key: str) -> Sequence[int]:
        """What `keep_counts` noted for this layer and these very voxels, if anything."""
        counted = self._counted
        return counted[2] if counted and counted[:2] == (key, version(self.coords)) else ()


class CachedMap:
    """A cached map from one level to another."""

    def __init__(self, source: Level, target: Level, kernel_map: KernelMap) -> None:
        self.source = source
        self.target = target
        self.kernel_map = kernel_map
        # An entry made while compiling has no versions, and so serves only that graph.
        self._versions = None if is_compiling() else self._current_versions()

    def is_current(self) -> bool:
        return is_compiling() or self._versions == self._current_versions()

    def _current_versions(self) -> tuple[int, int]:
        first = version(self.source.coords)
        return first, first if self.source is self.target else version(self.target.coords)


MapCache = dict[str, CachedMap]
