"""The voxelization and sparse convolution of `mmcv._ext`."""

import torch
from torch import Tensor

from torch_pcops.compat._shared import indice_conv, point_voxels
from torch_pcops.compat._shared.detection import buffer

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "fused_indice_conv_forward",
    "get_indice_pairs_2d_forward",
    "get_indice_pairs_3d_forward",
    "hard_voxelize_forward",
    "indice_conv_backward",
    "indice_conv_forward",
    "indice_maxpool_backward",
    "indice_maxpool_forward",
]

dynamic_point_to_voxel_forward = point_voxels.dynamic_point_to_voxel_forward
dynamic_point_to_voxel_backward = point_voxels.dynamic_point_to_voxel_backward
get_indice_pairs_2d_forward = get_indice_pairs_3d_forward = indice_conv.get_indice_pairs
indice_conv_forward = indice_conv.indice_conv
indice_conv_backward = indice_conv.indice_conv_backward
fused_indice_conv_forward = indice_conv.fused_indice_conv
indice_maxpool_forward = indice_conv.indice_maxpool
indice_maxpool_backward = indice_conv.indice_maxpool_backward


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    """Fills the first rows of the buffers, and `voxel_num` with their number."""
    total = buffer("voxel_num", voxel_num, torch.int64)
    count = point_voxels.fill_voxels(
        points,
        voxels,
        coors,
        num_points_per_voxel,
        voxel_size,
        coors_range,
        max_points,
        max_voxels,
        NDim,
        deterministic,
    )
    total.fill_(count)


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    """Each point's (z, y, x) cell, or -1 in every column if it is outside the range."""
    point_voxels.fill_cells(points, coors, voxel_size, coors_range, NDim)
