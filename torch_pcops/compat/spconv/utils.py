"""Hard voxelization of `cumm.tensorview` arrays."""

from collections.abc import Sequence
from contextlib import nullcontext as nullcontext
from typing import ClassVar

from torch_pcops.compat.cumm.tensorview import Tensor
from torch_pcops.compat.spconv.pytorch.utils import PointToVoxel


class _Generator:
    _NDIM: ClassVar[int]
    _DEVICE = "cpu"

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._NDIM:
            raise ValueError(f"vsize_xyz must have {self._NDIM} sizes, got {vsize_xyz}")
        sizes = num_point_features, max_num_voxels, max_num_points_per_voxel
        self._voxelize = PointToVoxel(vsize_xyz, coors_range_xyz, *sizes, self._DEVICE)
        self.grid_size = self._voxelize.grid_size

    def _run(self, points: Tensor, empty_mean: bool) -> tuple[Tensor, ...]:
        if not isinstance(points, Tensor):
            raise TypeError(
                f"points must come from cumm.tensorview.from_numpy, got {type(points).__name__}"
            )
        return tuple(map(Tensor, self._voxelize(points.data, empty_mean=empty_mean)))


class _OnCpu(_Generator):
    def point_to_voxel(self, points: Tensor, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        """Each voxel's points, its (z, y, x) indices and its count."""
        return self._run(points, False)

    def point_to_voxel_empty_mean(
        self, points: Tensor, clear_voxels: bool = True
    ) -> tuple[Tensor, ...]:
        return self._run(points, True)


class _OnGpu(_Generator):
    _DEVICE = "cuda"

    def point_to_voxel_hash(
        self, points: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        return self._run(points, empty_mean)


class Point2VoxelCPU1d(_OnCpu):
    _NDIM = 1


class Point2VoxelCPU2d(_OnCpu):
    _NDIM = 2


class Point2VoxelCPU3d(_OnCpu):
    _NDIM = 3


class Point2VoxelCPU4d(_OnCpu):
    _NDIM = 4


class Point2VoxelGPU1d(_OnGpu):
    _NDIM = 1


class Point2VoxelGPU2d(_OnGpu):
    _NDIM = 2


class Point2VoxelGPU3d(_OnGpu):
    _NDIM = 3


class Point2VoxelGPU4d(_OnGpu):
    _NDIM = 4
