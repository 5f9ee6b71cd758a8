"""The point operators of `mmcv.ops`, dense and stacked. Indices are int32."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops._ops import gather
from torch_pcops.compat._shared import packed, pointnet2, stacked
from torch_pcops.compat._shared.pointnet2 import IndexFunction, without_gradient
from torch_pcops.compat.pointnet2_ops import pointnet2_utils


def _is_stacked(**counts: Tensor | None) -> bool:
    given = [count is not None for count in counts.values()]
    if any(given) != all(given):
        raise ValueError(f"{' and '.join(counts)} must be given together")
    return all(given)


def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    """(B, N, 3) -> (B, num_points)."""
    xyz = pointnet2.cloud("points_xyz", points_xyz)
    return pointnet2.sample(xyz, num_points, pointnet2.MMCV_THREADS, False)


def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """(B, N, N) distances -> (B, num_points)."""
    return pointnet2.sample_by_matrix(points_dist, num_points)


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """(B, C, N), (B, M) -> (B, C, M)."""
    return gather.gather_points(features, indices)


def grouping_operation(
    features: Tensor,
    indices: Tensor,
    features_batch_cnt: Any = None,
    indices_batch_cnt: Any = None,
) -> Tensor:
    """(B, C, N), (B, M, S) -> (B, C, M, S), or stacked (N, C), (M, S) -> (M, C, S).

    A stacked index counts within its cloud, and reads zeros outside it.
    """
    if _is_stacked(features_batch_cnt=features_batch_cnt, indices_batch_cnt=indices_batch_cnt):
        return stacked.group(
            features, features_batch_cnt, indices, indices_batch_cnt, True
        ).contiguous()
    return gather.group_points(features, indices)


def ball_query(
    min_radius: float,
    max_radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Any = None,
    center_xyz_batch_cnt: Any = None,
) -> Tensor:
    """(B, M, sample_num): each ball padded with its first point, or all 0 if it is empty.

    A point at the centre counts even inside `min_radius`. Stacked clouds take no `min_radius`, and
    give (M, sample_num) indices within each cloud; an empty ball then opens with -1.
    """
    if _is_stacked(xyz_batch_cnt=xyz_batch_cnt, center_xyz_batch_cnt=center_xyz_batch_cnt):
        if min_radius != 0:
            raise ValueError(f"min_radius must be 0 for stacked clouds, got {min_radius}")
        centres, k = packed.points3("center_xyz", center_xyz), integer("sample_num", sample_num)
        idx = centres.new_zeros(len(centres), k, dtype=torch.int32)
        stacked.fill_balls(max_radius, k, centres, center_xyz_batch_cnt, xyz, xyz_batch_cnt, idx)
        return idx
    query, points = pointnet2.cloud("center_xyz", center_xyz), pointnet2.cloud("xyz", xyz)
    return pointnet2.balls(query, points, min_radius, max_radius, sample_num, True)


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """(B, k, M), nearest first; 0 for a missing neighbour. `transposed` inputs are (B, 3, N)."""
    if center_xyz is None:
        center_xyz = xyz
    if transposed:
        xyz = tensor("xyz", xyz, "B", "3", "N").mT
        center_xyz = tensor("center_xyz", center_xyz, "B", "3", "M").mT
    query, points = pointnet2.cloud("center_xyz", center_xyz), pointnet2.cloud("xyz", xyz)
    return pointnet2.nearest(query, points, integer("k", k, 1), False, True, False)[1]


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Distances, not squared and of `target`'s type, and indices into `source`: (B, N, 3) each."""
    dist, idx = pointnet2_utils.three_nn(target, source)
    return dist.to(target.dtype), idx


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """(B, C, M), (B, N, 3), (B, N, 3) -> (B, C, N). The gradient of `weight` is zero."""
    return pointnet2_utils.three_interpolate(features, indices, weight)


class FurthestPointSampling(IndexFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return without_gradient(ctx, furthest_point_sample(*args))


class FurthestPointSamplingWithDist(IndexFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return without_gradient(ctx, furthest_point_sample_with_dist(*args))


class BallQuery(IndexFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return without_gradient(ctx, ball_query(*args))


class KNN(IndexFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return without_gradient(ctx, knn(*args))


class ThreeNN(IndexFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        return without_gradient(ctx, three_nn(*args))


GatherPoints = pointnet2_utils.GatherOperation
GroupingOperation = pointnet2_utils.GroupingOperation
ThreeInterpolate = pointnet2_utils.ThreeInterpolate
