"""Hard voxelization of tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pcops import sparse
from torch_pcops._core.arguments import integer, tensor


class PointToVoxel:
    """Collects the first points of the first voxels. Its sizes and indices go (z, y, x).

    Every call returns new, cleared tensors, so `clear_voxels=False` saves nothing.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        size, corners = np.asarray(vsize_xyz, np.float32), np.asarray(coors_range_xyz, np.float32)
        if size.ndim != 1 or corners.shape != (2 * len(size),) or not (size > 0).all():
            raise ValueError(
                "vsize_xyz must be a positive size for each axis and coors_range_xyz two corners, "
                f"got {vsize_xyz} and {coors_range_xyz}"
            )
        low, high = corners.reshape(2, -1)[:, ::-1]
        self.ndim, self.device = len(size), torch.device(device)
        self.vsize, self.coors_range = size[::-1].tolist(), [*low.tolist(), *high.tolist()]
        self.grid_size = [math.floor(cells + 0.5) for cells in ((high - low) / size[::-1]).tolist()]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]
        self.num_point_features = integer("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = integer("max_num_voxels", max_num_voxels)
        self.max_num_points_per_voxel = integer(
            "max_num_points_per_voxel", max_num_points_per_voxel, 1
        )
        self._grid = size.tolist(), corners.tolist()

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """The (V, max_num_points_per_voxel, C) points, their voxels' indices, and their counts."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """Also each point's voxel, or -1. `empty_mean` pads a voxel with its points' mean."""
        if tensor("pc", pc, "P", "C").shape[1] != self.num_point_features:
            raise ValueError(f"pc must have {self.num_point_features} columns, got {pc.shape[1]}")
        if pc.device.type != self.device.type:
            raise ValueError(f"pc must be on {self.device} like the generator, got {pc.device}")
        limits = self.max_num_points_per_voxel, self.max_num_voxels
        voxels, coords, counts, ids = sparse.hard_voxelize(
            pc.detach(), *self._grid, *limits, return_inverse=True
        )
        if empty_mean:
            count = counts[:, None, None]
            kept = torch.arange(limits[0], device=pc.device)[:, None] < count
            voxels = voxels.where(kept, voxels.sum(1, keepdim=True) / count)
        return voxels, coords.flip(1), counts, ids


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's row of its voxel's features, or `invalid_value` for id -1."""
    spare = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, spare])[pc_voxel_id.to(seg_res_features.device)]
