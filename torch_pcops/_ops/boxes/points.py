"""Each point's box, and each box's points."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import coordinates, integer, number, optional_contiguous
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.clouds import cloud_points, cloud_sizes, is_packed

# The arguments with which each operator on points in boxes opens.
SCENES = "Tensor points, Tensor boxes, Tensor? lengths, Tensor? ptr, Tensor? box_ptr, float margin"

_fill_holders = raw("points_in_boxes")
_fill_members = raw("box_query")


def scenes(
    points: Tensor,
    boxes: Tensor,
    lengths: Tensor | None,
    ptr: Tensor | None,
    box_ptr: Tensor | None,
    margin: float,
) -> tuple[Any, ...]:
    """`SCENES` as a raw operator takes them."""
    if (ptr is None) != (box_ptr is None):
        raise ValueError("ptr and box_ptr must be given together")
    packed = is_packed(points, ptr)
    return (
        cloud_points("points", points, packed),
        coordinates("boxes", boxes, *(("T", "7") if packed else ("B", "T", "7"))),
        *cloud_sizes("", lengths, ptr, packed),
        optional_contiguous("box_ptr", box_ptr, "B + 1"),
        margin,
    )


@operator(f"points_in_boxes({SCENES}, bool mask) -> Tensor")
def _holders(*args: Any) -> Tensor:
    points, boxes, *_ = given = scenes(*args[:6])
    shape = (*points.shape[:-1], boxes.shape[-2]) if (mask := args[6]) else points.shape[:-1]
    out = points.new_empty(shape, dtype=torch.bool if mask else torch.int64)
    _fill_holders(*given, mask, out)
    return out


@operator(f"box_query({SCENES}, SymInt k, bool repeat) -> Tensor")
def _members(*args: Any) -> Tensor:
    _, boxes, *_ = given = scenes(*args[:6])
    k, repeat = args[6:]
    out = boxes.new_empty(*boxes.shape[:-1], integer("k", k), dtype=torch.int64)
    _fill_members(*given, repeat, out)
    return out


class PointsInBoxesFunction(Function):
    """:func:`points_in_boxes` as ``apply(points, boxes, lengths=None, ptr=None, box_ptr=None)``."""

    @staticmethod
    def forward(
        ctx: Any,
        points: Tensor,
        boxes: Tensor,
        lengths: Tensor | None = None,
        ptr: Tensor | None = None,
        box_ptr: Tensor | None = None,
    ) -> Tensor:
        first = points_in_boxes(points, boxes, lengths=lengths, ptr=ptr, box_ptr=box_ptr)
        ctx.mark_non_differentiable(first)
        return first

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * 5


class BoxQueryFunction(Function):
    """:func:`box_query` as ``apply(points, boxes, k, lengths=None, ptr=None, box_ptr=None)``."""

    @staticmethod
    def forward(
        ctx: Any,
        points: Tensor,
        boxes: Tensor,
        k: int,
        lengths: Tensor | None = None,
        ptr: Tensor | None = None,
        box_ptr: Tensor | None = None,
    ) -> Tensor:
        members = box_query(points, boxes, k, lengths=lengths, ptr=ptr, box_ptr=box_ptr)
        ctx.mark_non_differentiable(members)
        return members

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * 6


def points_in_boxes(
    points: Tensor,
    boxes: Tensor,
    *,
    lengths: Tensor | None = None,
    ptr: Tensor | None = None,
    box_ptr: Tensor | None = None,
    margin: float = 0.0,
    mask: bool = False,
) -> Tensor:
    """The lowest box of its scene that holds each point.

    A box includes its top and bottom faces, and not its sides. One that is not finite, or has a
    size that is not positive, holds nothing, so zeros pad a scene's boxes.

    Args:
        points: (B, N, 3), or (P, 3) for one scene or several end to end.
        boxes: (B, T, 7), or (T, 7) likewise, as for :func:`iou`.
        lengths: (B,) the number of valid points in each padded cloud.
        ptr: (B + 1,) where each packed cloud starts, and then P.
        box_ptr: (B + 1,) the same for packed boxes.
        margin: moves the four sides outwards by this much.
        mask: say for every box whether it holds the point.

    Returns:
        (B, N) or (P,) int64 boxes, or -1; with `mask`, (B, N, T) or (P, T) bool. A packed box is
        known by its row of `boxes`.

    Example:
        >>> points = torch.tensor([[0.0, 1.5, 0.0], [1.5, 0.0, 0.0]])
        >>> points_in_boxes(points, torch.tensor([[0.0, 0.0, 0.0, 4.0, 2.0, 2.0, torch.pi / 2]]))
        tensor([ 0, -1])
    """
    return _holders(points, boxes, lengths, ptr, box_ptr, number("margin", margin), bool(mask))


def box_query(
    points: Tensor,
    boxes: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    ptr: Tensor | None = None,
    box_ptr: Tensor | None = None,
    margin: float = 0.0,
    repeat: bool = False,
) -> Tensor:
    """The first `k` points in each box, in the order of their index.

    The other arguments are those of :func:`points_in_boxes`.

    Args:
        k: the number of indices for each box.
        repeat: fill a box that has fewer points by going through them again.

    Returns:
        (B, T, k) or (T, k) int64 indices, padded with -1. A packed point is known by its row.

    Example:
        >>> points = torch.tensor([[0.5, 0.0, 0.0], [3.0, 0.0, 0.0], [-0.5, 0.0, 0.0]])
        >>> cube = torch.tensor([[0.0, 0.0, 0.0, 2.0, 2.0, 2.0, 0.0]])
        >>> box_query(points, cube, 3), box_query(points, cube, 3, repeat=True)
        (tensor([[ 0,  2, -1]]), tensor([[0, 2, 0]]))
    """
    margin = number("margin", margin)
    return _members(points, boxes, lengths, ptr, box_ptr, margin, integer("k", k), bool(repeat))
