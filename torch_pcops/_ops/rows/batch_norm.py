"""Batch normalisation of feature rows, fused with a residual and a ReLU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, optional_contiguous, tensor
from torch_pcops._core.operator import is_eager, operator, raw

_fill_statistics = raw("batch_statistics")
_fill_output = raw("batch_norm")
_fill_gradients = raw("batch_norm_backward")


def _two_per_channel(feats: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if feats.dtype == torch.float64 else torch.float32
    first = feats.new_empty(feats.shape[1], dtype=dtype)
    return first, torch.empty_like(first)


def _measure(
    feats: Tensor, running: Sequence[Any], momentum: float, mask: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """The mean and variance of `feats`. Updates `running` in place."""
    feats = contiguous("feats", feats, "N", "C")
    mean, variance = _two_per_channel(feats)
    _fill_statistics(feats, mean, variance, *running, momentum, *mask)
    return mean, variance


@operator(
    "batch_statistics(Tensor feats, Tensor? running_mean, Tensor? running_var, Tensor? batches,"
    " float momentum, Tensor? valid, Tensor? count) -> Tensor[]"
)
def _statistics(feats: Tensor, *args: Any) -> list[Tensor]:
    """`_measure` for tracing: the updated running statistics follow the mean and variance."""
    running = [None if old is None else old.clone() for old in args[:3]]
    return [
        *_measure(feats, running, args[3], args[4:]),
        *(new for new in running if new is not None),
    ]


def _coefficients(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    return (
        contiguous("mean", mean, "C"),
        contiguous("variance", variance, "C"),
        optional_contiguous("weight", weight, "C"),
        optional_contiguous("bias", bias, "C"),
    )


@operator(
    "batch_norm(Tensor feats, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias,"
    " Tensor? residual, float eps, bool relu, bool own_statistics, Tensor? valid, Tensor? count)"
    " -> Tensor"
)
def _normalize(
    feats: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    relu: bool,
    own_statistics: bool,
    *mask: Tensor | None,
) -> Tensor:
    """`own_statistics` tells the gradient that `mean` and `variance` are those of `feats`."""
    feats = contiguous("feats", feats, "N", "C")
    residual = optional_contiguous("residual", residual, "N", "C")
    out = torch.empty_like(feats)
    _fill_output(
        feats, *_coefficients(mean, variance, weight, bias), residual, eps, relu, out, *mask
    )
    return out


@operator(
    "batch_norm_backward(Tensor grad, Tensor feats, Tensor mean, Tensor variance, Tensor? weight,"
    " Tensor? bias, Tensor? out, float eps, bool relu, bool own_statistics, Tensor? valid,"
    " Tensor? count) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _gradients(
    grad: Tensor,
    feats: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    eps: float,
    relu: bool,
    own_statistics: bool,
    *mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of `feats`, `weight` and `bias`, and, given `out`, of a residual behind the ReLU."""
    feats = contiguous("feats", feats, "N", "C")
    grad_feats = torch.empty_like(feats)
    grad_residual = None if out is None else torch.empty_like(feats)
    grad_weight, grad_bias = _two_per_channel(feats)
    _fill_gradients(
        contiguous("grad", grad, "N", "C"),
        feats,
        *_coefficients(mean, variance, weight, bias),
        optional_contiguous("out", out, "N", "C"),
        eps,
        relu,
        own_statistics,
        grad_feats,
        grad_residual,
        grad_weight,
        grad_bias,
        *mask,
    )
    if grad_residual is None:
        grad_residual = feats.new_empty(0)
    return grad_feats, grad_weight, grad_bias, grad_residual


@_normalize.gradient
class _NormalizeFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        out = _normalize(*args)
        *operands, residual, eps, relu, own_statistics, valid, count = args
        # Without a residual, the input alone tells where the ReLU was shut.
        ctx.save_for_backward(
            *operands, out if relu and residual is not None else None, valid, count
        )
        ctx.options = eps, relu, own_statistics
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, valid, count), needed = ctx.saved_tensors, ctx.needs_input_grad
        feats, weight, bias, residual = _gradients(grad, *saved, *ctx.options, valid, count)
        return (
            feats,
            None,
            None,
            weight if needed[3] else None,
            bias if needed[4] else None,
            (grad if saved[-1] is None else residual) if needed[5] else None,
            *[None] * 5,
        )


def batch_norm(
    feats: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    running: tuple[Any, Any, Any] = (None, None, None),
    training: bool = True,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    relu: bool = False,
    mask: tuple[Any, Any] = (None, None),
) -> Tensor:
    """``relu(normalised feats + residual)``, for (N, C) features.

    `running` is a BatchNorm's mean, variance and count of batches, which training updates.
    `mask` is a contiguous (N,) bool tensor and its sum. The rows that it leaves out are padding:
    they count for nothing, and give zeros.
    """
    mean, variance, _ = running
    own_statistics = training or mean is None
    step = -1.0 if momentum is None else momentum
    if own_statistics and is_eager(feats):
        mean, variance = _measure(feats, running, step, mask)
    elif own_statistics:
        values = tensor("feats", feats, "N", "C").detach()
        mean, variance, *updated = _statistics(values, *running, step, *mask)
        for i, new in enumerate(updated):
            running[i].copy_(new)
    return _normalize(
        feats, mean, variance, weight, bias, residual, eps, relu, own_statistics, *mask
    )
