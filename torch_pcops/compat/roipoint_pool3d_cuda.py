"""OpenPCDet's `roipoint_pool3d_cuda`."""

from torch import Tensor

from torch_pcops.compat._shared import rois


def forward(points: Tensor, boxes: Tensor, feats: Tensor, out: Tensor, empty: Tensor) -> int:
    """(B, T, S, 3 + C): each box's first S points with their features, repeated; or zeros."""
    boxes = rois.openpcdet_boxes("boxes", boxes, "B", "T")
    return rois.fill_samples(points, boxes, feats, out, empty, rois.OPENPCDET_MARGIN)
