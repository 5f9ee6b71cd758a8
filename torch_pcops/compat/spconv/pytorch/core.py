"""The sparse tensor."""

from collections.abc import Iterable
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pcops.compat._shared.sparse_rows import to_volume
from torch_pcops.compat.spconv.pytorch._voxels import Voxels


def expand_nd(ndim: int, val: Any, name: str = "val") -> list[int]:
    """`val` for each of `ndim` axes, unless it is a sequence of that many already."""
    values = val.tolist() if isinstance(val, np.ndarray | Tensor) else val
    values = list(values) if isinstance(values, Iterable) else [values] * ndim
    if not all(hasattr(value, "__index__") for value in values):
        raise TypeError(f"{name} must be one integer or {ndim}, got {val!r}")
    if len(values) != ndim:
        raise ValueError(f"{name} must be one integer or {ndim}, got {val!r}")
    return [index(value) for value in values]


def scatter_nd(indices: Tensor, updates: Tensor, shape: list[int]) -> Tensor:
    """Zeros of `shape`, with `updates` at the places that the last axis of `indices` names."""
    depth = indices.shape[-1]
    places = indices.reshape(-1, depth)
    rows = updates.reshape(len(places), int(np.prod(shape[depth:])))
    return to_volume(rows, places, shape[:depth], False).view(shape)


class SparseConvTensor:
    """(N, C) `features` on (N, 1 + ndim) int32 `indices`, batch first, in a bounded grid.

    Clients assign to its fields, so nothing is checked until a layer runs. `indice_dict` holds
    what the layers with an `indice_key` have left for later ones.
    """

    # The original's, which clients copy from tensor to tensor.
    grid: Tensor | None = torch.empty(0, device="cpu")
    voxel_num: Tensor | None = None
    benchmark = False
    thrust_allocator = _timer = force_algo = int8_scale = None

    is_quantized = False
    _voxels: Voxels | None = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[Any],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        if benchmark or enable_timer:
            raise NotImplementedError("benchmark and enable_timer must be off: use torch.profiler")
        self._features, self.indices, self.batch_size = features, indices, batch_size
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark_record: dict[str, Any] = {}
        self.voxel_num, self.force_algo = voxel_num, force_algo
        if grid is not None:
            self.grid = grid

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The cells of a (B, *shape, C) volume that are not all zero."""
        places = (x != 0).any(-1).nonzero()
        return cls(x[places.unbind(1)], places.int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        raise ValueError("features is read-only: write x = x.replace_feature(features)")

    @property
    def spatial_size(self) -> int:
        return int(np.prod(self.spatial_shape))

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A tensor of other features, which shares the indices and `indice_dict`."""
        other = object.__new__(SparseConvTensor)
        other.__dict__ = self.__dict__.copy()
        other._features, other.spatial_shape = feature, [*self.spatial_shape]
        return other

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """Some of the rows, with an empty `indice_dict`."""
        rows = self.replace_feature(self._features[valid_indices])
        rows.indices, rows.indice_dict, rows._voxels = self.indices[valid_indices], {}, None
        return rows

    def find_indice_pair(self, key: Any) -> Any:
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """(B, C, *spatial_shape), or with the channels last."""
        box = [int(self.batch_size), *self.spatial_shape]
        known = self._voxels
        distinct = known is not None and known.distinct and known.hold(self.indices)
        return to_volume(self._features, self.indices, box, channels_first, distinct)

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self._features + _features_of(other))

    __radd__ = __add__

    def __iadd__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        self._features += _features_of(other)
        return self

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"


def _features_of(value: Any) -> Any:
    return value.features if isinstance(value, SparseConvTensor) else value
