"""Pooling of point features over the cells of rotated boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer, number
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.boxes.points import SCENES, scenes

fill_pool = raw("roi_pool")
_fill_gradient = raw("roi_pool_backward")


def _in_one_type(args: Sequence[Any], name: str, values: Tensor) -> tuple[Any, ...]:
    """`SCENES` and then `values`, widened to the one type that the kernels compute in."""
    points, boxes, *rest = scenes(*args)
    if not values.is_floating_point():
        raise TypeError(f"{name} must be of a floating type, got {values.dtype}")
    if values.dtype == torch.float64 and points.dtype == boxes.dtype == torch.float32:
        points, boxes = points.double(), boxes.double()
    elif values.dtype != points.dtype and points.is_floating_point():
        values = values.to(points.dtype)
    return points, boxes, *rest, values


@operator(
    f"roi_pool({SCENES}, Tensor feats, SymInt[] cells, bool mean) -> (Tensor, Tensor, Tensor)"
)
def _pool(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The pooled features, each cell's number of points, and the point of each maximum."""
    feats, cells, mean = args[6:]
    packed = scenes(*args[:6])[0].dim() == 2
    feats = contiguous("feats", feats, *(("P", "C") if packed else ("B", "N", "C")))
    _, boxes, *_ = given = _in_one_type(args[:6], "feats", feats)
    shape = *boxes.shape[:-1], *cells
    pooled = boxes.new_empty(*shape, feats.shape[-1])
    counts = boxes.new_empty(*shape, 1, dtype=torch.int32)
    winners = counts.new_empty(0 if mean else pooled.shape)
    fill_pool(*given, pooled, counts, None if mean else winners)
    return pooled if pooled.dtype == feats.dtype else pooled.to(feats.dtype), counts, winners


@operator(f"roi_pool_backward({SCENES}, Tensor grad, Tensor counts, Tensor? winners) -> Tensor")
def _unpool(*args: Any) -> Tensor:
    grad, counts, winners = args[6:]
    points, *rest, wide = _in_one_type(args[:6], "grad", grad.contiguous())
    grad_feats = points.new_empty(*points.shape[:-1], grad.shape[-1])
    _fill_gradient(points, *rest, grad_feats, wide, counts, winners)
    return grad_feats.to(grad.dtype)


@_pool.gradient
class RoIPoolFunction(Function):
    """:func:`roi_pool` as ``apply(points, boxes, lengths, ptr, box_ptr, margin, feats, cells,
    mean)``, with three `cells`. It also returns each cell's count and the point of each maximum.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        pooled, counts, winners = _pool(*args)
        ctx.margin, mean = args[5], args[8]
        ctx.save_for_backward(*args[:5], counts, None if mean else winners)
        ctx.set_materialize_grads(False)
        return pooled, counts, winners

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        *given, counts, winners = ctx.saved_tensors
        if grad is not None:
            grad = _unpool(*given, ctx.margin, grad, counts, winners)
        return *(None,) * 6, grad, None, None


def roi_pool(
    points: Tensor,
    feats: Tensor,
    boxes: Tensor,
    cells: int | Sequence[int],
    *,
    reduce: str = "max",
    lengths: Tensor | None = None,
    ptr: Tensor | None = None,
    box_ptr: Tensor | None = None,
    margin: float = 0.0,
) -> Tensor:
    """Cuts each box into cells along its own axes, and pools the features of each cell's points.

    Every point counts, however crowded its cell. The result and its gradient are the same on every
    device and in every run. The other arguments are those of :func:`points_in_boxes`.

    Args:
        feats: (B, N, C) or (P, C), like `points`. They get their gradient; points and boxes, in
            which the result is piecewise constant, get none.
        cells: the number of cells along each axis of a box, or three numbers (X, Y, Z).
        reduce: "max" or "mean". The gradient of a tied maximum goes to the first point.

    Returns:
        (B, T, X, Y, Z, C) or (T, X, Y, Z, C), 0 in a cell without points.

    Example:
        >>> points = torch.tensor([[-0.5, 0.0, 0.0], [0.2, 0.0, 0.0], [0.7, 0.0, 0.0]])
        >>> cube = torch.tensor([[0.0, 0.0, 0.0, 2.0, 2.0, 2.0, 0.0]])
        >>> roi_pool(points, torch.tensor([[1.0], [2.0], [4.0]]), cube, (2, 1, 1)).flatten()
        tensor([1., 4.])
    """
    if reduce not in ("max", "mean"):
        raise ValueError(f"reduce must be 'max' or 'mean', got {reduce!r}")
    sizes = cells if isinstance(cells, (list, tuple)) else (cells,) * 3
    if len(sizes) != 3:
        raise ValueError(f"cells must be one integer or three, got {cells}")
    cells = [integer("cells", size, 1) for size in sizes]
    given = _detached(points), _detached(boxes), lengths, ptr, box_ptr, number("margin", margin)
    return _pool(*given, feats, cells, reduce == "mean")[0]


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x
