"""Extrusion of a label map into a volume."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer
from torch_pcops._core.operator import operator, raw

_fill_volume = raw("extrude")
_fill_column_sums = raw("extrude_backward")


@operator("extrude(Tensor seg_map, Tensor height_field, SymInt max_height) -> Tensor")
def _extrude(seg_map: Tensor, height_field: Tensor, max_height: int) -> Tensor:
    seg_map = contiguous("seg_map", seg_map, "B", "1", "H", "W")
    height_field = contiguous("height_field", height_field, "B", "1", "H", "W")
    b, _, h, w = seg_map.shape
    volume = seg_map.new_empty(b, h, w, integer("max_height", max_height))
    _fill_volume(seg_map, height_field, volume)
    return volume


@operator("extrude_backward(Tensor grad_volume, Tensor height_field) -> Tensor")
def _sum_columns(grad_volume: Tensor, height_field: Tensor) -> Tensor:
    grad_volume = contiguous("grad_volume", grad_volume, "B", "H", "W", "max_height")
    height_field = contiguous("height_field", height_field, "B", "1", "H", "W")
    sums = grad_volume.new_empty(*height_field.shape)
    _fill_column_sums(grad_volume, height_field, sums)
    return sums


@_extrude.gradient
class ExtrudeFunction(Function):
    """:func:`extrude` as ``apply(seg_map, height_field, max_height)``."""

    @staticmethod
    def forward(ctx: Any, seg_map: Tensor, height_field: Tensor, max_height: int) -> Tensor:
        volume = _extrude(seg_map, height_field, max_height)
        ctx.save_for_backward(height_field)
        return volume

    @staticmethod
    def backward(ctx: Any, grad_volume: Tensor) -> tuple[Tensor, None, None]:
        return _sum_columns(grad_volume, *ctx.saved_tensors), None, None


@_sum_columns.gradient
class _SumColumnsFunction(Function):
    @staticmethod
    def forward(ctx: Any, grad_volume: Tensor, height_field: Tensor) -> Tensor:
        ctx.save_for_backward(height_field)
        ctx.max_height = grad_volume.shape[3]
        return _sum_columns(grad_volume, height_field)

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, None]:
        return _extrude(grad_sums, *ctx.saved_tensors, ctx.max_height), None


def extrude(seg_map: Tensor, height_field: Tensor, max_height: int) -> Tensor:
    """Raises each pixel's label into a column of voxels.

    Args:
        seg_map: (B, 1, H, W) labels of any integer, floating or bool type. Floating labels get
            their gradient.
        height_field: (B, 1, H, W), of any integer type. Levels 0 to the height inclusive are
            filled, clipped at `max_height`; a negative height leaves the column empty.
        max_height: the number of levels.

    Returns:
        (B, H, W, max_height) of `seg_map`'s type, 0 above each column.

    Example:
        >>> extrude(torch.tensor([[[[7, 5]]]]), torch.tensor([[[[0, 2]]]]), 4)
        tensor([[[[7, 0, 0, 0],
                  [5, 5, 5, 0]]]])
    """
    return _extrude(seg_map, height_field, max_height)
