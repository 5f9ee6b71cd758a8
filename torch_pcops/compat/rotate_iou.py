"""The KITTI evaluation's `rotate_iou`, on the CPU and without numba."""

from typing import Any

import torch

from torch_pcops.boxes import iou
from torch_pcops.compat._shared.detection import given
from torch_pcops.compat._shared.overlaps import shares


def rotate_iou_gpu_eval(
    boxes: Any, query_boxes: Any, criterion: int = -1, device_id: int = 0
) -> Any:
    """The (N, K) float32 array of overlaps between arrays of (x, y, dx, dy, r), turned by -r.

    Criterion -1 gives the IoU, 0 divides the shared area by the query's, 1 by the box's, and any
    other leaves it. No GPU is used, whichever `device_id` names.
    """
    a, b = (
        given(name, torch.tensor(x.astype("float32")), "N", "5") * torch.tensor([1, 1, 1, 1, -1])
        for name, x in (("boxes", boxes), ("query_boxes", query_boxes))
    )
    if criterion in (0, 1):
        result = shares(a, b) if criterion == 1 else shares(b, a).t()
    else:
        result = iou(a, b, normalize=criterion == -1)
    return result.float().contiguous().numpy()
