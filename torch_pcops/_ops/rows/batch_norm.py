"""Batch normalisation of feature rows, fused with a residual and a ReLU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import BatchNorm1d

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


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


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
    out = torch.empty_like(feats)
    _fill_output(feats, *_dense(mean, variance, weight, bias, residual), eps, relu, out, *mask)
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
    grad_residual: Any = None if out is None else torch.empty_like(feats)
    grad_weight, grad_bias = _two_per_channel(feats)
    operands = _dense(grad, feats, mean, variance, weight, bias, out)
    grads = grad_feats, grad_residual, grad_weight, grad_bias
    _fill_gradients(*operands, eps, relu, own_statistics, *grads, *mask)
    return grad_feats, grad_weight, grad_bias, feats.new_empty(0) if out is None else grad_residual


def norm_gradients(
    grad: Tensor, saved: Sequence[Any], options: Sequence[Any], needed: Sequence[bool]
) -> tuple[Any, ...]:
    """That of the features, and those of the weight, bias and residual that are `needed`.

    `saved` and `options` are the further tensors and the other arguments of `_gradients`.
    """
    feats, weight, bias, residual = _gradients(grad, *saved, *options)
    return (
        feats,
        weight if needed[0] else None,
        bias if needed[1] else None,
        (grad if saved[-1] is None else residual) if needed[2] else None,
    )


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
        *saved, valid, count = ctx.saved_tensors
        options = *ctx.options, valid, count
        feats, *others = norm_gradients(grad, saved, options, ctx.needs_input_grad[3:6])
        return feats, None, None, *others, *[None] * 5


def statistics(
    feats: Tensor, state: dict[str, Any], mask: tuple[Any, Any]
) -> tuple[Tensor, Tensor, bool]:
    """The mean and variance that a norm, given as its `members`, applies in an eager call, and
    whether they are those of `feats`. Training updates the running ones.
    """
    running: Sequence[Any] = None, None, None
    if state["track_running_stats"] or not state["training"]:
        running = state["running_mean"], state["running_var"], state["num_batches_tracked"]
    if not state["training"] and running[0] is not None:
        return running[0], running[1], False
    momentum = state["momentum"]
    return *_measure(feats, running, -1.0 if momentum is None else momentum, mask), True


def normalize_eagerly(
    feats: Tensor, state: dict[str, Any], residual: Tensor | None, relu: bool, live: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """`normalize` outside autograd, followed by the `statistics`."""
    mean, variance, own_statistics = statistics(feats, state, (None, live))
    operands = feats, mean, variance, state["weight"], state["bias"], residual
    out = _normalize.compute(*operands, state["eps"], relu, own_statistics, None, live)
    return out, mean, variance, own_statistics


def normalize(
    norm: BatchNorm1d,
    feats: Tensor,
    relu: bool = False,
    residual: Tensor | None = None,
    mask: tuple[Any, Any] = (None, None),
) -> Tensor:
    """`batch_norm` with the parameters, the statistics and the mode of `norm`."""
    running: tuple[Any, Any, Any] = None, None, None
    if norm.track_running_stats or not norm.training:
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    options = norm.training, norm.momentum, norm.eps, relu, mask
    return batch_norm(feats, norm.weight, norm.bias, residual, running, *options)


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
    `mask` is a contiguous (N,) bool tensor and its sum, or None and the number of rows at the start
    that are valid. The other rows are padding: they count for nothing, and give zeros.
    """
    weight, bias = (
        optional_contiguous("weight", weight, "C"),
        optional_contiguous("bias", bias, "C"),
    )
    residual = optional_contiguous("residual", residual, "N", "C")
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
