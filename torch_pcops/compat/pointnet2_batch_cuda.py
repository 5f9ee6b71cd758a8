"""The batched PointNet++ extension of OpenPCDet and openpoints, and of IA-SSD and SASA."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer
from torch_pcops._ops.neighbors import ball_query
from torch_pcops.compat._shared.buffers import (
    fill_balls,
    furthest_point_sampling_with_dist_wrapper,
    furthest_point_sampling_wrapper,
    gather_points_grad_wrapper,
    gather_points_wrapper,
    group_points_grad_wrapper,
    group_points_wrapper,
    three_interpolate_grad_wrapper,
    three_interpolate_wrapper,
    three_nn_wrapper,
)
from torch_pcops.compat._shared.forks import deliver
from torch_pcops.compat._shared.pointnet2 import cloud

__all__ = [
    "ball_query_dilated_wrapper",
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_with_dist_wrapper",
    "furthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]

farthest_point_sampling_wrapper = furthest_point_sampling_wrapper


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, nsample: int, new_xyz: Tensor, xyz: Tensor, idx: Tensor
) -> int:
    """Fills `idx` (b, m, nsample), but for the rows of empty balls."""
    return fill_balls((b, n, m, nsample), (0.0, radius), False, new_xyz, xyz, idx)


def ball_query_dilated_wrapper(
    b: int,
    n: int,
    m: int,
    first: float,
    second: float,
    nsample: int,
    new_xyz: Tensor,
    xyz: Tensor,
    *buffers: Tensor,
) -> int:
    """The points between two radii.

    IA-SSD gives the outer radius first, and one buffer `idx`; a point at the query counts too. SASA
    gives the inner one first, and the buffers `idx_cnt` (b, m) and `idx`, which repeats cyclically.
    """
    if len(buffers) == 1:
        return fill_balls((b, n, m, nsample), (second, first), True, new_xyz, xyz, buffers[0])
    if len(buffers) != 2:
        raise TypeError(f"the buffers must be idx, or idx_cnt and idx, got {len(buffers)}")
    query, points = cloud("new_xyz", new_xyz), cloud("xyz", xyz)
    if (*query.shape[:2], points.shape[1]) != (b, m, n):
        raise ValueError(f"new_xyz and xyz must hold b={b} clouds of m={m} and n={n} points")
    found = ball_query(query, points, second, integer("nsample", nsample), min_radius=first)
    counts = (found >= 0).sum(2, keepdim=True)
    cycled = found.gather(2, torch.arange(nsample, device=found.device) % counts.clamp(min=1))
    deliver("idx_cnt idx", buffers, [counts.squeeze(2).int(), cycled.clamp(min=0).int()])
    return 1
