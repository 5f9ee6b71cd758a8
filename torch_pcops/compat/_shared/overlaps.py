"""Box overlap and suppression into the caller's buffers, and the originals' box layouts."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant, coordinates, number
from torch_pcops._ops.boxes.iou import fill_iou, iou
from torch_pcops._ops.boxes.nms import fill_nms
from torch_pcops.compat._shared.detection import buffer, given


def fill_bev(a: Tensor, b: Tensor, out: Tensor, normalize: bool, aligned: bool = False) -> int:
    """IoUs or shared areas of boxes seen from above, into (N, M) or, aligned, (N, 1)."""
    out = constant("out", out, "N", "M")
    out = buffer("out", out, out.dtype, len(a), 1 if aligned else len(b))
    if out.dtype == a.dtype == torch.float32 and out.is_contiguous():
        flat = out.view(-1) if aligned else out
        fill_iou(a.contiguous(), b.contiguous(), aligned, True, normalize, flat)
    else:
        result = iou(a, b, aligned=aligned, bev=True, normalize=normalize)
        given("out", out, "N", "M").copy_(result.view_as(out))
    return 1


def shares(a: Tensor, b: Tensor, aligned: bool = False) -> Tensor:
    """The share of each (x, y, dx, dy, yaw) box of `a` that each of `b` covers."""
    shared = iou(a.double(), b.double(), aligned=aligned, normalize=False)
    area = a[:, 2].double() * a[:, 3]
    return (shared / (area if aligned else area[:, None])).where(shared > 0, 0)


def keep_sorted(boxes: Tensor, keep: Tensor, threshold: float) -> Tensor:
    """NMS from above of boxes that come best first. Fills `keep`, on whichever device it is, and
    returns the 0-d count.
    """
    boxes, keep = coordinates("boxes", boxes, "N", "7 or 5"), constant("keep", keep, "N")
    keep = buffer("keep", keep, torch.int64, len(boxes))
    # The count follows the rows, so that one copy brings both to the host.
    found = boxes.new_empty(len(boxes) + 1, dtype=torch.int64)
    fill_nms(boxes, None, number("thresh", threshold), None, True, found[:-1], found[-1])
    found = found.to(keep.device)
    keep.copy_(found[:-1].clamp(min=0))
    return found[-1]


def unturned(boxes: Tensor) -> Tensor:
    """With a yaw of 0."""
    return torch.nn.functional.pad(boxes[:, :-1], (0, 1))


def from_corners(corners: Tensor, yaw: Tensor, offset: float = 0) -> Tensor:
    """(x1, y1, x2, y2) as (x, y, dx, dy, yaw), in float64 so that no corner moves."""
    low, high = corners.double().split(2, 1)
    return torch.cat([(low + high) / 2, high - low + offset, yaw.double()], 1)
