"""Grouped and depthwise convolution over a kernel map, and its derivatives."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, optional_contiguous, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops.sparse._convolve import autocast_dtype, autocast_operands, convolve
from torch_pcops.sparse._map import KernelMap

_fill_output = raw("grouped_conv")
_fill_weight_grad = raw("grouped_weight_grad")


def _real(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


# Both operators end in the map: its table, its reverse if known, and whether it is symmetric.
@operator(
    "grouped_conv(Tensor feats, Tensor weight, Tensor? bias, Tensor? residual, bool relu,"
    " int groups, Tensor table, Tensor? reverse, bool symmetric) -> Tensor"
)
def _conv(
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    groups: int,
    table: Tensor,
    *_: Any,
) -> Tensor:
    feats = contiguous("feats", feats, "rows_in", "Cin")
    weight = contiguous("weight", weight, "K", "Cin / groups", "Cout")
    bias = optional_contiguous("bias", bias, "Cout")
    residual = optional_contiguous("residual", residual, "rows_out", "Cout")
    table = contiguous("table", table, "K", "rows_out")
    out = feats.new_empty(table.shape[1], weight.shape[2])
    _fill_output(feats, weight, bias, residual, table, groups, relu, out)
    return out


@operator(
    "grouped_weight_grad(Tensor feats, Tensor grad_out, int groups, Tensor table, Tensor? reverse,"
    " bool symmetric) -> Tensor"
)
def _weight_grad(feats: Tensor, grad_out: Tensor, groups: int, table: Tensor, *_: Any) -> Tensor:
    feats = contiguous("feats", feats, "rows_in", "Cin")
    grad_out = contiguous("grad_out", grad_out, "rows_out", "Cout")
    table = contiguous("table", table, "K", "rows_out")
    shape = table.shape[0], feats.shape[1] // groups, grad_out.shape[1]
    grad = feats.new_empty(shape, dtype=_real(feats.dtype))
    _fill_weight_grad(feats, grad_out, table, groups, grad)
    return grad


def _feats_grad(grad: Tensor, weight: Tensor, rows_in: int, groups: int, *tables: Any) -> Tensor:
    table, reverse, symmetric = tables
    adjoint = weight.unflatten(2, (groups, -1)).transpose(1, 3).flatten(2)
    if symmetric:
        return _conv(grad, adjoint.flip(0), None, None, False, groups, *tables)
    if reverse is None:
        reverse = KernelMap(table, rows_in).transposed().table
    return _conv(grad, adjoint, None, None, False, groups, reverse, table, False)


@_conv.gradient
class _ConvFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        feats, weight, _, _, relu, ctx.groups, table, reverse, ctx.symmetric = args
        out = _conv(*args)
        ctx.save_for_backward(feats, weight, out if relu else None, table, reverse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats, weight, rectified, *tables = ctx.saved_tensors
        layer, needs = (ctx.groups, *tables, ctx.symmetric), ctx.needs_input_grad
        if rectified is not None:
            grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
        grad = grad.contiguous()
        return (
            _feats_grad(grad, weight, feats.shape[0], *layer) if needs[0] else None,
            _weight_grad(feats, grad, *layer) if needs[1] else None,
            grad.sum(0, dtype=weight.dtype) if needs[2] else None,
            grad if needs[3] else None,
            *[None] * 5,
        )


@_weight_grad.gradient
class _WeightGradFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        feats, grad_out, ctx.groups, table, reverse, ctx.symmetric = args
        ctx.save_for_backward(feats, grad_out, table, reverse)
        return _weight_grad(*args)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        feats, grad_out, *tables = ctx.saved_tensors
        layer = ctx.groups, *tables, ctx.symmetric
        of_feats = _feats_grad(grad_out, weight, feats.shape[0], *layer)
        return of_feats, _conv(feats, weight, None, None, False, *layer), None, None, None, None


def _fills_matrix_tiles(width_in: int, width_out: int) -> bool:
    """Whether each group is better off as an ordinary convolution, which is a matrix product."""
    return min(width_in, width_out) >= 16


def convolve_groups(
    feats: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    groups: int,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """As :func:`convolve`, with a weight of (K, Cin / groups, Cout)."""
    _, width_in, channels = tensor("weight", weight, "K", "Cin / groups", "Cout").shape
    if channels % groups != 0:
        raise ValueError(f"groups must divide the weight's {channels} outputs, got {groups}")
    expected = kernel_map.rows_in, groups * width_in
    if tensor("feats", feats, "rows_in", "Cin").shape != expected:
        raise ValueError(
            f"feats must have shape {expected} for {groups} groups of {width_in}, "
            f"got {tuple(feats.shape)}"
        )
    for name, added in (("bias", bias), ("residual", residual)):
        if added is not None and (not isinstance(added, Tensor) or added.shape[-1:] != (channels,)):
            raise ValueError(f"{name} must be a tensor of the weight's {channels} output channels")
    if _fills_matrix_tiles(width_in, channels // groups):
        parts: Any = [
            [None] * groups if x is None else x.chunk(groups, -1)
            for x in (feats, weight, bias, residual)
        ]
        outputs = [
            convolve(x, w, kernel_map, bias=b, residual=r, relu=relu)
            for x, w, b, r in zip(*parts, strict=True)
        ]
        return torch.cat(outputs, 1)
    feats, weight = autocast_operands(feats, weight)
    if residual is not None and autocast_dtype(feats):
        residual = residual.to(feats.dtype)
    real, reverse = _real(feats.dtype), None
    if bias is not None and bias.dtype == feats.dtype:
        bias = bias.to(real)
    if torch.is_grad_enabled() and feats.requires_grad and not kernel_map.symmetric:
        reverse = kernel_map.transposed().table
    tables = kernel_map.table, reverse, kernel_map.symmetric
    return _conv(feats, weight.to(real), bias, residual, bool(relu), groups, *tables)
