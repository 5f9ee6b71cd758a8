"""OpenPCDet's `iou3d_nms_cuda`, on (N, 7) boxes seen from above. Each serves either device."""

from torch import Tensor

from torch_pcops.compat._shared import overlaps
from torch_pcops.compat._shared.detection import given


def _fill(boxes_a: Tensor, boxes_b: Tensor, out: Tensor, normalize: bool, aligned: bool) -> int:
    a, b = given("boxes_a", boxes_a, "N", "7"), given("boxes_b", boxes_b, "M", "7")
    return overlaps.fill_bev(a, b, out, normalize, aligned)


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    """(N, M) shared areas."""
    return _fill(boxes_a, boxes_b, out, False, False)


def boxes_aligned_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    """(N, 1) shared areas, row by row."""
    return _fill(boxes_a, boxes_b, out, False, True)


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    """(N, M) IoUs."""
    return _fill(boxes_a, boxes_b, out, True, False)


def boxes_aligned_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    """(N, 1) IoUs, row by row."""
    return _fill(boxes_a, boxes_b, out, True, True)


def nms_gpu(boxes: Tensor, keep: Tensor, thresh: float) -> int:
    """Fills the start of `keep` for boxes that come best first, and returns how many are kept."""
    return int(overlaps.keep_sorted(given("boxes", boxes, "N", "7"), keep, thresh))


def nms_normal_gpu(boxes: Tensor, keep: Tensor, thresh: float) -> int:
    """The same, with every yaw taken as 0."""
    return nms_gpu(overlaps.unturned(given("boxes", boxes, "N", "7")), keep, thresh)


paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu
boxes_iou_bev_cpu = boxes_iou_bev_gpu
