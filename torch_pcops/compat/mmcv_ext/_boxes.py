"""The box operators of `mmcv._ext`. Where points meet a box, its z is its bottom."""

import math

import torch
from torch import Tensor

from torch_pcops import boxes as native
from torch_pcops._core.arguments import integer, number
from torch_pcops.compat import iou3d_nms_cuda
from torch_pcops.compat._shared import overlaps
from torch_pcops.compat._shared import rois as _rois
from torch_pcops.compat._shared.detection import buffer, given, store

__all__ = [
    "box_iou_rotated",
    "diff_iou_rotated_sort_vertices_forward",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "nms",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "roiaware_pool3d_backward",
    "roiaware_pool3d_forward",
    "roipoint_pool3d_forward",
]

iou3d_boxes_overlap_bev_forward = iou3d_nms_cuda.boxes_overlap_bev_gpu
roiaware_pool3d_backward = _rois.add_cell_gradients


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    """Fills the flat `ious` with IoUs (mode 0), or with the covered shares of `boxes1` (mode 1)."""
    a, b = given("boxes1", boxes1, "N", "5"), given("boxes2", boxes2, "M", "5")
    out = buffer("ious", ious, a.dtype, len(a) if aligned else len(a) * len(b))
    if integer("mode_flag", mode_flag, 0, 1):
        out.copy_(overlaps.shares(a, b, aligned).flatten())
    else:
        overlaps.fill_bev(a, b, out.view(len(a), 1 if aligned else len(b)), True, bool(aligned))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The kept rows of (x1, y1, x2, y2) boxes, whose sides are longer by `offset`."""
    corners = given("boxes", boxes, "N", "4")
    upright = overlaps.from_corners(
        corners, corners.new_zeros(len(corners), 1), number("offset", offset)
    )
    return native.nms(upright, scores, iou_threshold)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: int,
) -> Tensor:
    """The kept rows of `dets`, of which `dets_sorted` is in `order`.

    With `multi_label` a label follows each box. The original never compares it, and nor does this.
    """
    ranked = given("dets_sorted", dets_sorted, "N", "6" if multi_label else "5")[:, :5]
    order = buffer("order", order, torch.int64, len(ranked))
    keep = torch.empty_like(order)
    return order[keep[: int(overlaps.keep_sorted(ranked, keep, iou_threshold))]]


def iou3d_nms3d_forward(
    boxes: Tensor, keep: Tensor, keep_num: Tensor, nms_overlap_thresh: float
) -> None:
    """NMS from above, whatever its name says, of (N, 7) boxes that come best first."""
    count = overlaps.keep_sorted(given("boxes", boxes, "N", "7"), keep, nms_overlap_thresh)
    store("keep_num", keep_num, count, torch.int64)


def iou3d_nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, keep_num: Tensor, nms_overlap_thresh: float
) -> None:
    """The same, with every yaw taken as 0."""
    upright = overlaps.unturned(given("boxes", boxes, "N", "7"))
    iou3d_nms3d_forward(upright, keep, keep_num, nms_overlap_thresh)


def _centred(boxes: Tensor, *dims: str) -> Tensor:
    return _rois.centred(given("boxes", boxes, *dims, "7"))


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    _rois.fill_first(_centred(boxes, "B", "T"), points, out)


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    _rois.fill_masks(_centred(boxes, "B", "T"), points, out)


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    _rois.fill_mask_by_box(_centred(boxes, "T"), points, out)


def roiaware_pool3d_forward(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    argmax: Tensor,
    pts_idx_of_voxels: Tensor,
    pooled_features: Tensor,
    pool_method: int,
) -> None:
    buffers = argmax, pts_idx_of_voxels, pooled_features
    _rois.fill_cells(_centred(rois, "T"), pts, pts_feature, *buffers, pool_method)


def roipoint_pool3d_forward(
    points: Tensor, boxes: Tensor, feats: Tensor, out: Tensor, empty: Tensor
) -> None:
    _rois.fill_samples(points, _centred(boxes, "B", "T"), feats, out, empty)


def diff_iou_rotated_sort_vertices_forward(
    vertices: Tensor, mask: Tensor, num_valid: Tensor
) -> Tensor:
    """(B, N, 9): the distinct valid ones of 24 centred vertices by angle, and then the first again.

    `num_valid` only counts `mask`. mmcv's Python loses vertices on shared edges before it gets
    here; :func:`torch_pcops.boxes.iou` is exact and has a gradient.
    """
    points = given("vertices", vertices, "B", "N", "24", "2")
    valid = buffer("mask", mask, torch.bool, *points.shape[:3])
    # Of vertices that coincide, as the corners of equal boxes do, only the first counts.
    gaps = (points[:, :, :, None] - points[:, :, None]).abs().amax(4)
    reach = points.abs().amax(3).where(valid, 0).amax(2)[..., None, None]
    valid = valid & ~((gaps <= 1e-6 * reach) & valid[:, :, None]).tril(-1).any(3)
    angles = (torch.atan2(points[..., 1], points[..., 0]) % (2 * math.pi)).where(valid, math.inf)
    angles, order = (x[..., :8] for x in angles.sort(stable=True))
    first = order[..., :1]
    return torch.cat([order.where(angles < math.inf, first), first], 2).int()
