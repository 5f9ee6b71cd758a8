"""Sparse convolution over a kernel map, and its derivatives.

The convolution, its adjoint and the weight gradient are the three partial derivatives of one
trilinear form, so each one's gradient is made of the other two.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, optional_contiguous
from torch_pcops._core.operator import is_eager, operator, raw
from torch_pcops._core.torch_internals import any_requires_grad, direct_apply, fp32_precision
from torch_pcops.sparse._map import KernelMap, map_with_plan

_AUTOCAST_TYPES = torch.float32, torch.float16, torch.bfloat16

_fill_output = raw("sparse_conv")
_fill_weight_grad = raw("sparse_weight_grad")


def _uses_tf32(feats: Tensor) -> bool:
    return feats.dtype is torch.float32 and fp32_precision("cuda", "matmul") == "tf32"


def _new_output(
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    table: Tensor,
    plan: Tensor | None,
    symmetric: bool,
    adjoint: bool,
    relu: bool,
    outputs_first: bool = False,
) -> Tensor:
    if outputs_first:
        weight = weight.flatten(1, -2)
        out = feats.new_empty(table.shape[1], weight.shape[2 if adjoint else 0])
    else:
        out = feats.new_empty(table.shape[1], weight.shape[1 if adjoint else 2])
    options = symmetric, adjoint, relu, _uses_tf32(feats), outputs_first
    _fill_output(feats, weight, bias, residual, table, plan, *options, out)
    return out


@operator(
    "sparse_conv(Tensor feats, Tensor weight, Tensor? bias, Tensor? residual, Tensor table, "
    "Tensor? plan, bool symmetric, bool adjoint, bool relu) -> Tensor"
)
def _conv(
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    table: Tensor,
    *options: Any,
) -> Tensor:
    return _new_output(
        contiguous("feats", feats, "rows_in", "Cin"),
        contiguous("weight", weight, "K", "Cin", "Cout"),
        optional_contiguous("bias", bias, "Cout"),
        optional_contiguous("residual", residual, "rows_out", "Cout"),
        contiguous("table", table, "K", "rows_out"),
        *options,
    )


@operator(
    "sparse_weight_grad(Tensor feats, Tensor grad_out, Tensor table, Tensor? pairs, "
    "bool symmetric, ScalarType dtype) -> Tensor"
)
def _weight_grad(
    feats: Tensor,
    grad_out: Tensor,
    table: Tensor,
    pairs: Tensor | None,
    symmetric: bool,
    dtype: torch.dtype,
) -> Tensor:
    feats = contiguous("feats", feats, "rows_in", "Cin")
    grad_out = contiguous("grad_out", grad_out, "rows_out", "Cout")
    table = contiguous("table", table, "K", "rows_out")
    grad = feats.new_empty(table.shape[0], feats.shape[1], grad_out.shape[1], dtype=dtype)
    _fill_weight_grad(feats, grad_out, table, pairs, symmetric, _uses_tf32(feats), False, grad)
    return grad


def _offsets_first(weight: Tensor) -> Tensor:
    """(Cout, *kernel_size, Cin) as (K, Cin, Cout)."""
    return weight.flatten(1, -2).permute(1, 2, 0).contiguous()


def _apply(
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    kernel_map: KernelMap,
    adjoint: bool,
    relu: bool,
    outputs_first: bool = False,
) -> Tensor:
    """For dense operands. An eager call keeps the map itself for the backward pass, and with it
    the map's cache.
    """
    if not is_eager(feats, weight, bias, residual):
        weight = _offsets_first(weight) if outputs_first else weight
        lists = kernel_map.table, kernel_map._plan(), kernel_map.symmetric
        return _conv(feats, weight, bias, residual, *lists, adjoint, relu)
    args = feats, weight, bias, residual, kernel_map, adjoint, relu, outputs_first
    if is_grad_enabled() and any_requires_grad(feats, weight, bias, residual):
        return _apply_with_map(*args)
    return convolve_eagerly(*args)


def convolve_eagerly(
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    kernel_map: KernelMap,
    *options: bool,
) -> Tensor:
    """`_apply` outside autograd."""
    lists = kernel_map.table, kernel_map._plan(), kernel_map.symmetric
    return _new_output(feats, weight, bias, residual, *lists, *options)


def gradient_operands(kernel_map: KernelMap, grad: Tensor) -> tuple[KernelMap, Tensor]:
    """The map and the rows of `grad` that `feats_gradient` and `weight_gradient` take."""
    return kernel_map._for_gradient(grad.contiguous())


def feats_gradient(
    grad_out: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    adjoint: bool = False,
    outputs_first: bool = False,
) -> Tensor:
    reverse = kernel_map if kernel_map.symmetric else kernel_map.transposed()
    operands = grad_out.contiguous(), weight.contiguous(), None, None
    return _apply(*operands, reverse, not adjoint, False, outputs_first)


def weight_gradient(
    feats: Tensor, grad_out: Tensor, kernel_map: KernelMap, dtype: torch.dtype
) -> Tensor:
    table, pairs, symmetric = kernel_map.table, kernel_map._pairs(), kernel_map.symmetric
    return _weight_grad(feats, grad_out, table, pairs, symmetric, dtype)


def _weight_gradient_like(ctx: Any, feats: Tensor, grad: Tensor, kernel_map: KernelMap) -> Tensor:
    """In the layout of the weight that the forward pass was given."""
    dtype, shape = ctx.weight_dtype, ctx.foreign_shape
    if not (ctx.adjoint or is_grad_enabled()) and is_eager(grad):
        lists, foreign = (kernel_map.table, kernel_map._pairs(), kernel_map.symmetric), bool(shape)
        native = lists[0].shape[0], feats.shape[1], grad.shape[1]
        out = feats.new_empty(shape or native, dtype=dtype)
        filled = out.flatten(1, -2) if foreign else out
        _fill_weight_grad(feats.contiguous(), grad, *lists, _uses_tf32(feats), foreign, filled)
        return out
    out = weight_gradient(feats, grad, kernel_map, dtype)
    if ctx.adjoint:
        out = (out.flip(0) if kernel_map.symmetric else out).mT
    return out if shape is None else out.permute(2, 0, 1).reshape(shape)


def remember(
    ctx: Any, feats: Tensor, weight: Tensor, kernel_map: KernelMap, adjoint: bool, foreign: bool
) -> tuple[Any, Any]:
    """Notes on `ctx` what `operand_gradients` needs, and returns the two tensors to be saved."""
    ctx.kernel_map, ctx.adjoint, ctx.weight_dtype = kernel_map, adjoint, weight.dtype
    ctx.foreign_shape = weight.shape if foreign else None
    needs_feats, needs_weight = ctx.needs_input_grad[:2]
    return feats if needs_weight else None, weight if needs_feats else None


def operand_gradients(ctx: Any, feats: Tensor, weight: Tensor, grad: Tensor) -> tuple[Any, Any]:
    """Of feats and weight, which are the first inputs of `ctx`. See `remember`."""
    kernel_map, rows = gradient_operands(ctx.kernel_map, grad)
    (needs_feats, needs_weight), grad_feats, grad_weight = ctx.needs_input_grad[:2], None, None
    if needs_feats:
        outputs_first = ctx.foreign_shape is not None
        grad_feats = feats_gradient(rows, weight, kernel_map, ctx.adjoint, outputs_first)
    if needs_weight:
        grad_weight = _weight_gradient_like(ctx, feats, rows, kernel_map)
    return grad_feats, grad_weight


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Of feats, weight, bias and residual."""
    feats, weight, rectified = ctx.saved_tensors
    needs_bias, needs_residual = ctx.needs_input_grad[2:4]
    if rectified is not None:
        grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
    grad_bias = grad.sum(0, dtype=ctx.bias_dtype) if needs_bias else None
    return *operand_gradients(ctx, feats, weight, grad), grad_bias, grad if needs_residual else None


class _MapFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        feats, weight, bias, _, kernel_map, adjoint, relu, outputs_first = args
        out = convolve_eagerly(*args)
        saved = remember(ctx, feats, weight, kernel_map, adjoint, outputs_first)
        ctx.save_for_backward(*saved, out if relu else None)
        ctx.bias_dtype = None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad), None, None, None, None


_apply_with_map = direct_apply(_MapFunction)


@_conv.gradient
class _TableFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        feats, weight, bias, _, table, plan, symmetric, adjoint, relu = args
        out = _conv(*args)
        kernel_map = map_with_plan(table, feats.shape[0], symmetric, plan)
        saved = remember(ctx, feats, weight, kernel_map, adjoint, False)
        ctx.save_for_backward(*saved, out if relu else None)
        ctx.bias_dtype = None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad), None, None, None, None, None


@_weight_grad.gradient
class _WeightGradFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        feats, grad_out, table, _, ctx.symmetric, _ = args
        ctx.save_for_backward(feats, grad_out, table)
        return _weight_grad(*args)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        feats, grad_out, table = ctx.saved_tensors
        kernel_map = KernelMap(table, feats.shape[0], symmetric=ctx.symmetric)
        of_feats = feats_gradient(grad_out, weight, kernel_map)
        of_grad_out = _apply(
            feats.contiguous(), weight.contiguous(), None, None, kernel_map, False, False
        )
        return of_feats, of_grad_out, None, None, None, None


def convolve_into(
    out: Tensor, feats: Tensor, weight: Tensor, kernel_map: KernelMap, adjoint: bool = False
) -> None:
    """Overwrites the contiguous `out`, outside autograd and autocast. The `adjoint` multiplies by
    each offset's transposed weights.
    """
    operands = feats.contiguous(), weight.contiguous(), None, None
    table, plan, symmetric = kernel_map.table, kernel_map._plan(), kernel_map.symmetric
    _fill_output(*operands, table, plan, symmetric, adjoint, False, _uses_tf32(feats), False, out)


def autocast_dtype(feats: Tensor) -> torch.dtype | None:
    device = "cuda" if feats.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and feats.dtype in _AUTOCAST_TYPES:
        return torch.get_autocast_dtype(device)
    return None


def autocast_operands(feats: Tensor, weight: Tensor, name: str = "weight") -> tuple[Tensor, Tensor]:
    """Both in the type to compute in. A float32 weight stays: the kernel narrows it."""
    dtype = autocast_dtype(feats)
    if dtype is not None and weight.dtype in _AUTOCAST_TYPES:
        if weight.dtype not in (dtype, torch.float32):
            weight = weight.to(dtype)
        return feats if feats.dtype == dtype else feats.to(dtype), weight
    if weight.dtype != feats.dtype and feats.is_floating_point():
        raise TypeError(f"{name} must be {feats.dtype} like the features, got {weight.dtype}")
    return feats, weight


def checked_operands(
    feats: Tensor, weight: Tensor, kernel_map: KernelMap, outputs_first: bool
) -> tuple[Tensor, Tensor]:
    """Those of `convolve`, contiguous and in the type to compute in."""
    if not isinstance(kernel_map, KernelMap):
        raise TypeError(f"kernel_map must be a KernelMap, got {type(kernel_map).__name__}")
    feats = contiguous("feats", feats, "rows_in", "Cin")
    if feats.shape[0] != kernel_map.rows_in:
        raise ValueError(
            f"feats must have the map's {kernel_map.rows_in} input rows, got {feats.shape[0]}"
        )
    if not outputs_first:
        weight = contiguous("weight", weight, "K", "Cin", "Cout")
    return autocast_operands(feats, weight.contiguous())


def convolve(
    feats: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    outputs_first: bool = False,
) -> Tensor:
    """``relu(bias + residual + sum(feats[table[k]] @ weight[k] for k in range(K)))``, rounded once.

    Args:
        feats: (rows_in, Cin).
        weight: (K, Cin, Cout), of the type of `feats` unless autocast is on.
        kernel_map: on the device of `feats`.
        bias: (Cout,), of the type of `feats`, or float32 beside a half type.
        residual: (rows_out, Cout).
        relu: whether to rectify the result.
        outputs_first: whether the weight is (Cout, *kernel_size, Cin) instead.
    """
    feats, weight = checked_operands(feats, weight, kernel_map, outputs_first)
    if bias is not None:
        bias = contiguous("bias", bias, "Cout")
    if residual is not None:
        residual = contiguous("residual", residual, "rows_out", "Cout")
        if residual.dtype != feats.dtype and autocast_dtype(feats):
            residual = residual.to(feats.dtype)
    return _apply(feats, weight, bias, residual, kernel_map, False, bool(relu), outputs_first)
