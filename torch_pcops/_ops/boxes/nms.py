"""Non-maximum suppression of rotated boxes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import constant, coordinates, integer, number, optional_contiguous
from torch_pcops._core.operator import operator, raw

fill_nms = raw("box_nms")


@operator(
    "box_nms(Tensor boxes, Tensor scores, float threshold, Tensor? groups, SymInt? max_keep,"
    " bool bev) -> Tensor"
)
def _nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    groups: Tensor | None,
    max_keep: int | None,
    bev: bool,
) -> Tensor:
    boxes = coordinates("boxes", boxes, "N", "7 or 5")
    groups = optional_contiguous("groups", groups, "N")
    if scores.is_complex() or scores.dtype == torch.bool:
        raise TypeError(f"scores must be real numbers, got {scores.dtype}")
    if max_keep is None and boxes.is_meta:
        raise ValueError("max_keep must be given beside boxes on the meta device")
    order = scores.sort(stable=True, descending=True).indices.contiguous()
    keep = boxes.new_empty(len(boxes) if max_keep is None else max_keep, dtype=torch.int64)
    count = keep.new_empty(())
    fill_nms(boxes, order, threshold, groups, bev, keep, count)
    return keep[: int(count)] if max_keep is None else keep


@_nms.fake
def _(boxes: Tensor, *args: Any) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size() if args[3] is None else args[3]
    return boxes.new_empty(count, dtype=torch.int64)


class NMSFunction(Function):
    """:func:`nms` as ``apply(boxes, scores, threshold, groups=None, max_keep=None, bev=False)``."""

    @staticmethod
    def forward(
        ctx: Any,
        boxes: Tensor,
        scores: Tensor,
        threshold: float,
        groups: Tensor | None = None,
        max_keep: int | None = None,
        bev: bool = False,
    ) -> Tensor:
        keep = nms(boxes, scores, threshold, groups=groups, max_keep=max_keep, bev=bev)
        ctx.mark_non_differentiable(keep)
        return keep

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * 6


def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    *,
    groups: Tensor | None = None,
    max_keep: int | None = None,
    bev: bool = False,
) -> Tensor:
    """Keeps each box, best first, unless its :func:`iou` with a kept one is above `threshold`.

    The result is the same on every device. Equal scores go in the order of their index, and NaN
    ranks highest, as in ``torch.sort``.

    Args:
        boxes: (N, 7) or (N, 5), as for :func:`iou`.
        scores: (N,).
        threshold: not negative. A box at exactly this IoU stays.
        groups: (N,) int32 or int64 labels, such as classes or scenes. Only boxes of one group
            suppress each other.
        max_keep: stop at this many boxes, over all groups. The result then has this length, and the
            call does not synchronise.
        bev: compare seven columns in the bird's-eye view, as most lidar detectors do.

    Returns:
        The int64 rows of the kept boxes, best first; with `max_keep`, padded with -1.

    Example:
        >>> boxes = torch.tensor([[x, 0.0, 4.0, 2.0, 0.0] for x in (0.0, 1.0, 9.0)])
        >>> nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5, max_keep=3)
        tensor([ 1,  2, -1])
    """
    return _nms(
        constant("boxes", boxes, "N", "7 or 5"),
        constant("scores", scores, "N"),
        number("threshold", threshold),
        groups,
        None if max_keep is None else integer("max_keep", max_keep),
        bool(bev),
    )
