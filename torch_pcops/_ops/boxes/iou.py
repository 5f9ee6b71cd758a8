"""The overlap of rotated boxes."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import coordinates
from torch_pcops._core.operator import operator, raw

fill_iou = raw("box_iou")
_fill_gradients = raw("box_iou_backward")


def _operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return coordinates("a", a, "N", "7 or 5"), coordinates("b", b, "M", "7 or 5")


@operator("box_iou(Tensor a, Tensor b, bool aligned, bool bev, bool normalize) -> Tensor")
def _iou(a: Tensor, b: Tensor, aligned: bool, bev: bool, normalize: bool) -> Tensor:
    a, b = _operands(a, b)
    out = a.new_empty(a.shape[0]) if aligned else a.new_empty(a.shape[0], b.shape[0])
    fill_iou(a, b, aligned, bev, normalize, out)
    return out


@operator(
    "box_iou_backward(Tensor grad, Tensor a, Tensor b, bool aligned, bool bev, bool normalize,"
    " bool by_a, bool by_b) -> (Tensor, Tensor)"
)
def _iou_backward(
    grad: Tensor, a: Tensor, b: Tensor, aligned: bool, bev: bool, normalize: bool, *wanted: bool
) -> tuple[Tensor, Tensor]:
    """A gradient that is not wanted is empty."""
    (a, b), (by_a, by_b) = _operands(a, b), wanted
    grad_a, grad_b = a.new_empty(a.shape if by_a else 0), b.new_empty(b.shape if by_b else 0)
    outputs = grad_a if by_a else None, grad_b if by_b else None
    _fill_gradients(grad.contiguous(), a, b, aligned, bev, normalize, *outputs)
    return grad_a, grad_b


@_iou.gradient
class IoUFunction(Function):
    """:func:`iou` as ``apply(a, b, aligned=False, bev=False, normalize=True)``."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        aligned: bool = False,
        bev: bool = False,
        normalize: bool = True,
    ) -> Tensor:
        ctx.options = aligned, bev, normalize
        out = _iou(a, b, aligned, bev, normalize)
        ctx.save_for_backward(a, b)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        by_a, by_b = ctx.needs_input_grad[:2]
        grad_a, grad_b = _iou_backward(grad, *ctx.saved_tensors, *ctx.options, by_a, by_b)
        return grad_a if by_a else None, grad_b if by_b else None, None, None, None


def iou(
    a: Tensor, b: Tensor, *, aligned: bool = False, bev: bool = False, normalize: bool = True
) -> Tensor:
    """The intersection over union of rotated boxes, in space or in the plane.

    It is computed in float64 and rounded once, to the same bits on every device. Disjoint boxes
    give exactly 0, as does a box that is not finite or has a size that is not positive.

    Args:
        a: (N, 7) rows of (x, y, z, dx, dy, dz, yaw), or (N, 5) of (x, y, dx, dy, yaw): the centre,
            the full sizes, and radians from +x towards +y. They get their gradient.
        b: (M, 7) or (M, 5), like `a`. They get their gradient.
        aligned: pair each row of `a` with the same row of `b` alone.
        bev: take the bird's-eye view of seven columns, without z and dz.
        normalize: divide by the union. If false, give the shared volume or area itself.

    Returns:
        (N, M), or (N,) if aligned. float32, or float64 for float64 boxes.

    Example:
        >>> a = torch.tensor([[0.0, 0.0, 4.0, 2.0, 0.0]])
        >>> b = torch.tensor([[1.0, 0.0, 4.0, 2.0, 0.0], [0.0, 0.0, 4.0, 2.0, torch.pi / 2]])
        >>> iou(a, b)
        tensor([[0.6000, 0.3333]])
    """
    return _iou(a, b, bool(aligned), bool(bev), bool(normalize))
