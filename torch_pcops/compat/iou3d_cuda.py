"""mmdetection3d 0.x's `iou3d_cuda`. Boxes are (x1, y1, x2, y2, r), with a yaw of -r."""

from torch import Tensor

from torch_pcops.compat._shared import overlaps
from torch_pcops.compat._shared.detection import given


def _boxes(name: str, value: Tensor) -> Tensor:
    boxes = given(name, value, "N", "5")
    return overlaps.from_corners(boxes[:, :4], -boxes[:, 4:])


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    """(N, M) shared areas."""
    return overlaps.fill_bev(_boxes("boxes_a", boxes_a), _boxes("boxes_b", boxes_b), out, False)


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    """(N, M) IoUs."""
    return overlaps.fill_bev(_boxes("boxes_a", boxes_a), _boxes("boxes_b", boxes_b), out, True)


def nms_gpu(boxes: Tensor, keep: Tensor, thresh: float, device_id: int | None = None) -> int:
    """Fills the start of `keep` for boxes that come best first, and returns how many are kept.

    It runs where the boxes are, which is what callers give as `device_id`.
    """
    return int(overlaps.keep_sorted(_boxes("boxes", boxes), keep, thresh))


def nms_normal_gpu(boxes: Tensor, keep: Tensor, thresh: float, device_id: int | None = None) -> int:
    """The same, with every r taken as 0."""
    return int(overlaps.keep_sorted(overlaps.unturned(_boxes("boxes", boxes)), keep, thresh))
