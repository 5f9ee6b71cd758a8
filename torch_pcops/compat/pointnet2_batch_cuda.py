"""The batched PointNet++ extension of OpenPCDet and openpoints."""

from torch import Tensor

from torch_pcops.compat._shared.buffers import (
    fill_balls,
    furthest_point_sampling_wrapper,
    gather_points_grad_wrapper,
    gather_points_wrapper,
    group_points_grad_wrapper,
    group_points_wrapper,
    three_interpolate_grad_wrapper,
    three_interpolate_wrapper,
    three_nn_wrapper,
)

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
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
