"""Features on voxels and on points."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_pcops.compat.torchsparse.tensor import PointTensor as PointTensor
from torch_pcops.compat.torchsparse.tensor import _OnVoxels
from torch_pcops.compat.torchsparse.utils import Triple, make_ntuple
from torch_pcops.compat.torchsparse2.utils import to_dense
from torch_pcops.compat.torchsparse2.utils.tensor_cache import _cache_for_new_tensor

_allow_negative_coordinates = False


def get_allow_negative_coordinates() -> bool:
    return _allow_negative_coordinates


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """Whether strided layers may make voxels below 0."""
    global _allow_negative_coordinates
    _allow_negative_coordinates = allow_negative_coordinates


class SparseTensor(_OnVoxels):
    """(N, C) `feats` on (N, 4) `coords`. `spatial_range` is the batch size and the grid's shape.

    A data set may hold NumPy arrays and (N, 3) coordinates here, for `sparse_collate` to finish.
    Derived tensors share `_caches`, and clients share it by assignment.
    """

    batch_column = 0

    def __init__(
        self,
        feats: Any,
        coords: Any,
        stride: Triple = 1,
        spatial_range: Sequence[int] | Tensor | None = None,
    ) -> None:
        self.feats, self.coords, self.stride = feats, coords, make_ntuple(stride, 3)
        self.spatial_range = None if spatial_range is None else tuple(map(int, spatial_range))
        self._caches = _cache_for_new_tensor()

    def _derived(self, feats: Tensor) -> "SparseTensor":
        derived = object.__new__(SparseTensor)
        derived.feats, derived.coords, derived.stride = feats, self.coords, self.stride
        derived.spatial_range, derived._caches = self.spatial_range, self._caches
        return derived

    def half(self) -> "SparseTensor":
        self.feats = self.feats.half()
        return self

    def dense(self) -> Tensor:
        """(*spatial_range, C)."""
        if self.spatial_range is None:
            raise ValueError("dense() needs a tensor that was given a spatial_range")
        return to_dense(self.feats, self.coords, self.spatial_range)
