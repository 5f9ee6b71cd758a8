"""OpenPCDet's `roiaware_pool3d_cuda`."""

from torch import Tensor

from torch_pcops.compat._shared import rois as _rois
from torch_pcops.compat._shared.rois import OPENPCDET_MARGIN, openpcdet_boxes

# Its CPU code moves a box's sides a thousand times further than its kernels do.
_CPU_MARGIN = 1e-2

backward = _rois.add_cell_gradients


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
    boxes = openpcdet_boxes("rois", rois, "T")
    return _rois.fill_cells(boxes, pts, pts_feature, *buffers, pool_method, OPENPCDET_MARGIN)


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """(B, N): each point's lowest box, or -1."""
    return _rois.fill_first(
        openpcdet_boxes("boxes", boxes, "B", "T"), points, out, OPENPCDET_MARGIN
    )


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """(T, N): 1 where a box holds a point, and else 0."""
    return _rois.fill_mask_by_box(openpcdet_boxes("boxes", boxes, "T"), points, out, _CPU_MARGIN)
