"""mmdetection3d 0.x's `roiaware_pool3d_ext`. Boxes are (x, y, bottom, w, l, h, r)."""

import math

import torch
from torch import Tensor

from torch_pcops.compat._shared import rois as _rois
from torch_pcops.compat._shared.detection import given

backward = _rois.add_cell_gradients


def _boxes(name: str, value: Tensor, *dims: str) -> Tensor:
    x, y, z, width, length, height, r = _rois.centred(given(name, value, *dims, "7")).unbind(-1)
    return torch.stack([x, y, z, length, width, height, -r - math.pi / 2], -1)


def forward(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    argmax: Tensor,
    pts_idx_of_voxels: Tensor,
    pooled_features: Tensor,
    pool_method: int,
) -> int:
    """The maximum (method 0) or the mean (1) over each cell of each box."""
    buffers = argmax, pts_idx_of_voxels, pooled_features
    return _rois.fill_cells(_boxes("rois", rois, "T"), pts, pts_feature, *buffers, pool_method)


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """(B, N): each point's lowest box, or -1."""
    return _rois.fill_first(_boxes("boxes", boxes, "B", "T"), points, out)


def points_in_boxes_batch(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """(B, N, T): 1 where a box holds a point, and else 0."""
    return _rois.fill_masks(_boxes("boxes", boxes, "B", "T"), points, out)


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """The same for one cloud, as (T, N)."""
    return _rois.fill_mask_by_box(_boxes("boxes", boxes, "T"), points, out)
