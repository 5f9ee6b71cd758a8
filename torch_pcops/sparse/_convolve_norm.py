"""A sparse convolution, a batch norm, a residual and a ReLU as one eager call.

An eager network waits for Python rather than for its kernels. This runs the kernels of the separate
layers, with one node of autograd.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.nn import BatchNorm1d

from torch_pcops._core.operator import is_eager
from torch_pcops._core.torch_internals import direct_apply, is_watched, members
from torch_pcops._ops.rows.batch_norm import norm_gradients, normalize_eagerly
from torch_pcops.sparse._convolve import (
    checked_operands,
    convolve_eagerly,
    operand_gradients,
    remember,
)
from torch_pcops.sparse._map import KernelMap


class _ConvolveAndNormalize(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        feats, weight, scale, shift, residual, (kernel_map, foreign, state, relu, live) = args
        sums = convolve_eagerly(feats, weight, None, None, kernel_map, False, False, foreign)
        out, mean, variance, own_statistics = normalize_eagerly(sums, state, residual, relu, live)
        operands = remember(ctx, feats, weight, kernel_map, False, foreign)
        # Without a residual, the sums alone tell where the ReLU was shut.
        rectified = out if relu and residual is not None else None
        ctx.save_for_backward(*operands, sums, mean, variance, scale, shift, rectified)
        ctx.options = state["eps"], relu, own_statistics, None, live
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats, weight, *saved = ctx.saved_tensors
        of_sums, *of_norm = norm_gradients(grad, saved, ctx.options, ctx.needs_input_grad[2:5])
        return *operand_gradients(ctx, feats, weight, of_sums), *of_norm, None


_apply = direct_apply(_ConvolveAndNormalize)


def can_normalize(norm: BatchNorm1d, feats: Tensor, channels: int) -> bool:
    """Whether `convolve_and_normalize` may take `norm`, after a layer to `channels`."""
    return is_eager(feats) and norm.num_features == channels and not is_watched(norm)


def convolve_and_normalize(
    feats: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    norm: BatchNorm1d,
    relu: bool,
    residual: Tensor | None = None,
    live: Tensor | None = None,
    outputs_first: bool = False,
) -> Tensor:
    """``relu(norm(convolve(feats, weight, kernel_map)) + residual)``, of the first `live` rows."""
    feats, weight = checked_operands(feats, weight, kernel_map, outputs_first)
    if residual is not None and residual.dtype is not feats.dtype:
        residual = residual.to(feats.dtype)
    state = members(norm)
    if is_grad_enabled():
        others = kernel_map, outputs_first, state, relu, live
        return _apply(feats, weight, state["weight"], state["bias"], residual, others)
    sums = convolve_eagerly(feats, weight, None, None, kernel_map, False, False, outputs_first)
    return normalize_eagerly(sums, state, residual, relu, live)[0]
