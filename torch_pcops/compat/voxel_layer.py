"""mmdetection3d 0.x's `voxel_layer`. Coordinates are (z, y, x)."""

from torch_pcops.compat._shared import point_voxels

hard_voxelize = point_voxels.fill_voxels
dynamic_voxelize = point_voxels.fill_cells
dynamic_point_to_voxel_forward = point_voxels.dynamic_point_to_voxel_forward
dynamic_point_to_voxel_backward = point_voxels.dynamic_point_to_voxel_backward
