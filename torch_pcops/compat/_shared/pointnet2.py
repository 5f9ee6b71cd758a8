"""Sampling and neighbour search with the habits of the PointNet++ extensions.

None of them has a way to say "no neighbour".
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import constant, coordinates, integer, number, tensor
from torch_pcops._core.operator import operator, raw

fill_samples = raw("pointnet2_sample")
fill_balls = raw("pointnet2_ball_query")
_fill_by_matrix = raw("mmcv_sample_with_dist")
fill_nearest = raw("pointnet2_knn")

# The largest thread block of the old sampling kernels, which decides their ties.
POINTNET2_THREADS, MMCV_THREADS = 512, 1024


def cloud(name: str, value: Any) -> Tensor:
    """`value` outside autograd, if it is a batch of 3D points."""
    if tensor(name, value, "B", "N", "3").shape[2] != 3:
        raise ValueError(f"{name} must have shape (B, N, 3), got {tuple(value.shape)}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must be of a floating type, got {value.dtype}")
    return value.detach() if value.requires_grad else value


def widened(query: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Both clouds as the kernels take them. A cloud that searches itself stays one tensor."""
    queries = coordinates("query", query, "B", "M", "D")
    return queries, queries if points is query else coordinates("points", points, "B", "N", "D")


@operator("legacy_sample(Tensor xyz, SymInt npoint, int threads, bool skip_origin) -> Tensor")
def sample(xyz: Tensor, npoint: int, threads: int, skip_origin: bool) -> Tensor:
    xyz = coordinates("xyz", xyz, "B", "N", "3")
    idx = xyz.new_empty(xyz.shape[0], integer("npoint", npoint), dtype=torch.int32)
    fill_samples(xyz, threads, skip_origin, idx)
    return idx


@operator("furthest_point_sample_with_dist(Tensor dist, SymInt num_samples) -> Tensor")
def _furthest_point_sample_with_dist(dist: Tensor, num_samples: int) -> Tensor:
    """Sampling from index 0 by a (B, N, N) matrix. A taken point may be taken again."""
    dist = coordinates("dist", dist, "B", "N", "N")
    samples = dist.new_empty(dist.shape[0], integer("num_samples", num_samples), dtype=torch.int64)
    _fill_by_matrix(dist, samples)
    return samples


def sample_by_matrix(dist: Tensor, npoint: int) -> Tensor:
    picks = _furthest_point_sample_with_dist(constant("dist", dist, "B", "N", "N"), npoint)
    return picks.int().clamp_(min=0)


@operator(
    "legacy_ball_query(Tensor new_xyz, Tensor xyz, float min_radius, float radius, SymInt nsample, "
    "bool coincident) -> Tensor"
)
def balls(
    new_xyz: Tensor, xyz: Tensor, min_radius: float, radius: float, nsample: int, coincident: bool
) -> Tensor:
    """With `coincident`, a point at the query counts whatever the radii are."""
    query, points = widened(new_xyz, xyz)
    b, m, _ = query.shape
    idx = query.new_empty(b, m, integer("nsample", nsample), dtype=torch.int32)
    radii = number("min_radius", min_radius), number("radius", radius)
    fill_balls(query, points, *radii, coincident, False, idx)
    return idx


@operator(
    "legacy_knn(Tensor query, Tensor points, SymInt k, bool root, bool transposed, bool wide) "
    "-> (Tensor, Tensor)"
)
def nearest(
    query: Tensor, points: Tensor, k: int, root: bool, transposed: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    """Squared distances, or their `root`, and int32 indices, or int64 if `wide`.

    Each is (B, M, k), or (B, k, M) if `transposed`. A missing neighbour is inf at index 0.
    """
    query, points = widened(query, points)
    (b, m, _), k = query.shape, integer("k", k)
    dist = query.new_empty(b, k, m) if transposed else query.new_empty(b, m, k)
    idx = torch.empty_like(dist, dtype=torch.int64 if wide else torch.int32)
    fill_nearest(query, points, math.inf, root, transposed, dist, idx)
    return dist, idx


def three_nearest(unknown: Tensor, known: Tensor, root: bool) -> tuple[Tensor, Tensor]:
    return nearest(cloud("unknown", unknown), cloud("known", known), 3, root, False, False)


class IndexFunction(Function):
    """The base of the originals' Functions whose outputs have no gradient."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def without_gradient(ctx: Any, outputs: Any) -> Any:
    ctx.mark_non_differentiable(*(outputs if isinstance(outputs, tuple) else (outputs,)))
    return outputs
