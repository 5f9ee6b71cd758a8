"""The autograd Functions and grouping layers of `pointnet2_ops`. Indices are int32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from torch_pcops._core.arguments import constant
from torch_pcops._ops.gather import GatherPointsFunction, GroupPointsFunction
from torch_pcops.compat._shared.pointnet2 import IndexFunction, three_nearest, without_gradient
from torch_pcops.compat.pointnet2_ops import _ext


def furthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """(B, N, 3) -> (B, npoint). After index 0, points with x² + y² + z² <= 0.001 are skipped."""
    return _ext.furthest_point_sampling(xyz, npoint)


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(B, C, N), (B, M) -> (B, C, M)."""
    return _ext.gather_points(features, idx)


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(B, C, N), (B, M, S) -> (B, C, M, S)."""
    return _ext.group_points(features, idx)


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """(B, M, nsample): each ball padded with its first point, or all 0 if it is empty."""
    return _ext.ball_query(new_xyz, xyz, radius, nsample)


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Distances, not squared, and indices into `known`, each (B, N, 3) and without a gradient."""
    return three_nearest(unknown, known, True)


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """(B, C, M), (B, N, 3), (B, N, 3) -> (B, C, N). The gradient of `weight` is zero."""
    if constant("weight", weight, "B", "N", "3") is weight:
        return _ext.three_interpolate(features, idx, weight)
    return ThreeInterpolate.apply(features, idx, weight)


class FurthestPointSampling(IndexFunction):
    @staticmethod
    def forward(ctx: Any, xyz: Tensor, npoint: int) -> Tensor:
        return without_gradient(ctx, furthest_point_sample(xyz, npoint))


class BallQuery(IndexFunction):
    @staticmethod
    def forward(ctx: Any, radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
        return without_gradient(ctx, ball_query(radius, nsample, xyz, new_xyz))


class ThreeNN(IndexFunction):
    @staticmethod
    def forward(ctx: Any, unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        return without_gradient(ctx, three_nn(unknown, known))


class GatherOperation(GatherPointsFunction):
    pass


class GroupingOperation(GroupPointsFunction):
    pass


class ThreeInterpolate(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
        out = _ext.three_interpolate(features, idx, weight)
        ctx.save_for_backward(idx, weight)
        ctx.sources = features.shape[2]
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, Tensor | None]:
        idx, weight = ctx.saved_tensors
        grad_features = _ext.three_interpolate_grad(grad_out, idx, weight.detach(), ctx.sources)
        return grad_features, None, torch.zeros_like(weight) if ctx.needs_input_grad[2] else None


class QueryAndGroup(nn.Module):
    """Each centre's ball: its points' offsets from the centre, then their features."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius = radius
        self.nsample = nsample
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """(B, N, 3), (B, M, 3), (B, C, N) -> (B, 3 + C, M, nsample)."""
        if features is None and not self.use_xyz:
            raise ValueError("features must be given when use_xyz is False")
        idx = ball_query(self.radius, self.nsample, xyz, new_xyz)
        parts = [] if features is None else [grouping_operation(features, idx)]
        if self.use_xyz:
            parts.insert(0, grouping_operation(xyz.mT, idx) - new_xyz.mT[..., None])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class GroupAll(nn.Module):
    """The whole cloud as one group. Coordinates stay absolute, and `new_xyz` is not read."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(
        self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None
    ) -> Tensor:
        """(B, N, 3), (B, C, N) -> (B, 3 + C, 1, N)."""
        if features is None:
            return xyz.mT[:, :, None]
        return (torch.cat([xyz.mT, features], 1) if self.use_xyz else features)[:, :, None]
