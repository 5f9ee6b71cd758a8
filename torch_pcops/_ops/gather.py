"""Reading features at indices: gather, group and interpolate.

Each op is linear in every floating input, so its gradients are its own transposes and the set is
closed under differentiation: derivatives of any order exist.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer
from torch_pcops._core.operator import Operator, operator, raw
from torch_pcops._core.torch_internals import is_deterministic

fill_gathered = raw("gather_points")
fill_gather_sums = raw("gather_points_backward")
fill_grouped = raw("group_points")
fill_group_sums = raw("group_points_backward")
fill_interpolated = raw("interpolate_points")
fill_weighted_sums = raw("interpolate_points_backward")
_fill_products = raw("interpolate_points_weight_backward")


def _sum_type(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype is torch.float64 else torch.float32


def weights_for(values: Tensor, weight: Tensor) -> Tensor:
    weight = contiguous("weight", weight, "B", "M", "K")
    dtype = _sum_type(values)
    return weight.to(dtype) if weight.dtype is not dtype and weight.is_floating_point() else weight


def _new_sums(grad: Tensor, num_points: int) -> Tensor:
    shape = grad.shape
    return grad.new_empty(shape[0], shape[1], integer("num_points", num_points))


@operator("gather_points(Tensor features, Tensor idx) -> Tensor")
def _gather(features: Tensor, idx: Tensor) -> Tensor:
    features, idx = (
        contiguous("features", features, "B", "C", "N"),
        contiguous("idx", idx, "B", "M"),
    )
    b, c, _ = features.shape
    gathered = features.new_empty(b, c, idx.shape[1])
    fill_gathered(features, idx, gathered)
    return gathered


@operator("gather_points_backward(Tensor grad, Tensor idx, SymInt num_points) -> Tensor")
def gather_backward(grad: Tensor, idx: Tensor, num_points: int) -> Tensor:
    grad, idx = contiguous("grad", grad, "B", "C", "M"), contiguous("idx", idx, "B", "M")
    sums = _new_sums(grad, num_points)
    fill_gather_sums(grad, idx, is_deterministic(), sums)
    return sums


@operator("group_points(Tensor features, Tensor idx) -> Tensor")
def _group(features: Tensor, idx: Tensor) -> Tensor:
    features, idx = (
        contiguous("features", features, "B", "C", "N"),
        contiguous("idx", idx, "B", "M", "K"),
    )
    (b, c, _), (_, m, k) = features.shape, idx.shape
    grouped = features.new_empty(b, c, m, k)
    fill_grouped(features, idx, grouped)
    return grouped


@operator("group_points_backward(Tensor grad, Tensor idx, SymInt num_points) -> Tensor")
def group_backward(grad: Tensor, idx: Tensor, num_points: int) -> Tensor:
    grad, idx = contiguous("grad", grad, "B", "C", "M", "K"), contiguous("idx", idx, "B", "M", "K")
    sums = _new_sums(grad, num_points)
    fill_group_sums(grad, idx, is_deterministic(), sums)
    return sums


@operator("interpolate_points(Tensor features, Tensor idx, Tensor weight) -> Tensor")
def _interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    features, idx = (
        contiguous("features", features, "B", "C", "N"),
        contiguous("idx", idx, "B", "M", "K"),
    )
    b, c, _ = features.shape
    interpolated = features.new_empty(b, c, idx.shape[1])
    fill_interpolated(features, idx, weights_for(features, weight), interpolated)
    return interpolated


@operator(
    "interpolate_points_backward(Tensor grad, Tensor idx, Tensor weight, SymInt num_points)"
    " -> Tensor"
)
def interpolate_backward(grad: Tensor, idx: Tensor, weight: Tensor, num_points: int) -> Tensor:
    grad, idx = contiguous("grad", grad, "B", "C", "M"), contiguous("idx", idx, "B", "M", "K")
    sums = _new_sums(grad, num_points)
    fill_weighted_sums(grad, idx, weights_for(grad, weight), is_deterministic(), sums)
    return sums


@operator("interpolate_points_weight_backward(Tensor grad, Tensor features, Tensor idx) -> Tensor")
def weight_backward(grad: Tensor, features: Tensor, idx: Tensor) -> Tensor:
    grad, features = (
        contiguous("grad", grad, "B", "C", "M"),
        contiguous("features", features, "B", "C", "N"),
    )
    idx = contiguous("idx", idx, "B", "M", "K")
    products = grad.new_empty(*idx.shape, dtype=_sum_type(grad))
    _fill_products(grad, features, idx, products)
    return products


def _read(ctx: Any, read: Operator, features: Tensor, idx: Tensor) -> Tensor:
    out = read(features, idx)
    ctx.save_for_backward(idx)
    ctx.num_points = features.shape[2]
    return out


@_gather.gradient
class GatherPointsFunction(Function):
    """:func:`gather_points` as ``apply(features, idx)``."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, idx: Tensor) -> Tensor:
        return _read(ctx, _gather, features, idx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return gather_backward(grad, *ctx.saved_tensors, ctx.num_points), None


@_group.gradient
class GroupPointsFunction(Function):
    """:func:`group_points` as ``apply(features, idx)``."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, idx: Tensor) -> Tensor:
        return _read(ctx, _group, features, idx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return group_backward(grad, *ctx.saved_tensors, ctx.num_points), None


@gather_backward.gradient
@group_backward.gradient
class _SumAtIndicesFunction(Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, idx: Tensor, num_points: int) -> Tensor:
        ctx.save_for_backward(idx)
        return (gather_backward if idx.dim() == 2 else group_backward)(grad, idx, num_points)

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, None, None]:
        (idx,) = ctx.saved_tensors
        return (_gather if idx.dim() == 2 else _group)(grad_sums, idx), None, None


def _save_factors(ctx: Any, values: Tensor, idx: Tensor, weight: Tensor) -> None:
    """Each factor is kept only if the other needs its gradient."""
    needs = ctx.needs_input_grad
    ctx.save_for_backward(values if needs[2] else None, idx, weight if needs[0] else None)


@_interpolate.gradient
class InterpolatePointsFunction(Function):
    """:func:`interpolate_points` as ``apply(features, idx, weight)``."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
        interpolated = _interpolate(features, idx, weight)
        _save_factors(ctx, features, idx, weight)
        ctx.num_points = features.shape[2]
        return interpolated

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        features, idx, weight = ctx.saved_tensors
        return (
            None if weight is None else interpolate_backward(grad, idx, weight, ctx.num_points),
            None,
            None if features is None else weight_backward(grad, features, idx),
        )


@interpolate_backward.gradient
class _WeightedSumsFunction(Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, idx: Tensor, weight: Tensor, num_points: int) -> Tensor:
        _save_factors(ctx, grad, idx, weight)
        return interpolate_backward(grad, idx, weight, num_points)

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        grad, idx, weight = ctx.saved_tensors
        return (
            None if weight is None else _interpolate(grad_sums, idx, weight),
            None,
            None if grad is None else weight_backward(grad, grad_sums, idx),
            None,
        )


@weight_backward.gradient
class _ProductsFunction(Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, features: Tensor, idx: Tensor) -> Tensor:
        ctx.save_for_backward(grad, features, idx)
        return weight_backward(grad, features, idx)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        grad, features, idx = ctx.saved_tensors
        needs = ctx.needs_input_grad
        return (
            _interpolate(features, idx, weight) if needs[0] else None,
            interpolate_backward(grad, idx, weight, features.shape[2]) if needs[1] else None,
            None,
        )


def gather_points(features: Tensor, idx: Tensor) -> Tensor:
    """The features of chosen points.

    Args:
        features: (B, C, N), of any floating type.
        idx: (B, M), int32 or int64. -1 gives zeros and takes no gradient; any other index outside
            the cloud is an IndexError.

    Returns:
        (B, C, M), where ``out[b, c, m] = features[b, c, idx[b, m]]``.

    Example:
        >>> gather_points(torch.tensor([[[10.0, 20.0, 30.0]]]), torch.tensor([[2, 0, -1]]))
        tensor([[[30., 10.,  0.]]])
    """
    return _gather(features, idx)


def group_points(features: Tensor, idx: Tensor) -> Tensor:
    """The features of each query's neighbours.

    Args:
        features: (B, C, N), of any floating type.
        idx: (B, M, K), int32 or int64, as from :func:`ball_query` or :func:`knn`. -1 gives zeros
            and takes no gradient; any other index outside the cloud is an IndexError.

    Returns:
        (B, C, M, K), where ``out[b, c, m, k] = features[b, c, idx[b, m, k]]``.

    Example:
        >>> group_points(torch.tensor([[[10.0, 20.0, 30.0]]]), torch.tensor([[[2, 0], [1, -1]]]))
        tensor([[[[30., 10.],
                  [20.,  0.]]]])
    """
    return _group(features, idx)


def interpolate_points(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """Weighted sums of each query's neighbours. Both features and weights get their gradient.

    Args:
        features: (B, C, N), of any floating type.
        idx: (B, M, K) for any K, int32 or int64. -1 adds nothing, whatever its weight holds; any
            other index outside the cloud is an IndexError.
        weight: (B, M, K), of any floating type. It is applied, and the sum taken, in float32; for
            float64 features, in float64.

    Returns:
        (B, C, M) of `features`' type, where ``out[b, c, m]`` is the sum over k of
        ``weight[b, m, k] * features[b, c, idx[b, m, k]]``.

    Example:
        >>> features, idx = torch.tensor([[[10.0, 20.0, 30.0]]]), torch.tensor([[[0, 2], [1, -1]]])
        >>> interpolate_points(features, idx, torch.tensor([[[0.25, 0.75], [0.5, 0.5]]]))
        tensor([[[25., 10.]]])
    """
    return _interpolate(features, idx, weight)
