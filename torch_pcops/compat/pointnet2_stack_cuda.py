"""OpenPCDet's PointNet++ extension for stacked clouds, which fills its caller's buffers."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import contiguous, coordinates, integer, tensor
from torch_pcops._core.operator import raw
from torch_pcops._ops.neighbors import knn
from torch_pcops._ops.rows.gather import interpolate_rows
from torch_pcops.compat._shared import packed, stacked
from torch_pcops.compat._shared.buffers import furthest_point_sampling_wrapper
from torch_pcops.compat._shared.vector_pool import (
    query_stacked_local_neighbor_idxs_wrapper_stack,
    query_three_nn_by_stacked_local_idxs_wrapper_stack,
    vector_pool_grad_wrapper,
    vector_pool_wrapper,
)
from torch_pcops.compat.pointops import _C

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
    "voxel_query_wrapper",
]

_fill_voxel_balls = raw("voxel_query")

farthest_point_sampling_wrapper = furthest_point_sampling_wrapper


def ball_query_wrapper(
    B: int,
    M: int,
    radius: float,
    nsample: int,
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    xyz: Tensor,
    xyz_batch_cnt: Tensor,
    idx: Tensor,
) -> int:
    """Indices count within their cloud. An empty ball gets -1 first, and keeps the rest."""
    clouds = len(tensor("xyz_batch_cnt", xyz_batch_cnt, "B"))
    packed.check_sizes(B=(B, clouds), M=(M, len(packed.points3("new_xyz", new_xyz))))
    stacked.fill_balls(radius, nsample, new_xyz, new_xyz_batch_cnt, xyz, xyz_batch_cnt, idx)
    return 1


def voxel_query_wrapper(
    M: int,
    R1: int,
    R2: int,
    R3: int,
    nsample: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    new_xyz: Tensor,
    xyz: Tensor,
    new_coords: Tensor,
    point_indices: Tensor,
    idx: Tensor,
) -> int:
    """The first points within `radius`, inclusive, in a window of the dense table `point_indices`.

    Indices are rows of `xyz`, padded as those of a ball.
    """
    table = contiguous("point_indices", point_indices, "B", "Z", "Y", "X")
    (_, z, y, x), (m, k) = table.shape, tensor("idx", idx, "M", "nsample").shape
    packed.check_sizes(M=(M, m), R1=(R1, z), R2=(R2, y), R3=(R3, x), nsample=(nsample, k))
    _fill_voxel_balls(
        coordinates("xyz", xyz, "N", "3"),
        coordinates("new_xyz", new_xyz, "M", "3"),
        contiguous("new_coords", new_coords, "M", "4"),
        table,
        packed.radius_of("radius", radius),
        integer("z_range", z_range),
        integer("y_range", y_range),
        integer("x_range", x_range),
        idx,
    )
    return 1


def stack_farthest_point_sampling_wrapper(
    xyz: Tensor, temp: Tensor, xyz_batch_cnt: Tensor, idx: Tensor, npoint: Tensor
) -> int:
    """`npoint` holds each cloud's number of samples. `temp` is neither read nor written."""
    xyz = packed.points3("xyz", xyz)
    ptr, sample_ptr = stacked.divisions("xyz_batch_cnt", xyz_batch_cnt, "npoint", npoint, xyz)
    tensor("temp", temp, "N")
    total = len(tensor("idx", idx, "M"))
    packed.fill("idx", idx, packed.sample(xyz, ptr, sample_ptr, total, None, False))
    return 1


def group_points_wrapper(
    B: int,
    M: int,
    C: int,
    nsample: int,
    features: Tensor,
    features_batch_cnt: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    out: Tensor,
) -> int:
    grouped = stacked.group(features, features_batch_cnt, idx, idx_batch_cnt, False)
    m, c, k = grouped.shape
    packed.check_sizes(B=(B, len(idx_batch_cnt)), M=(M, m), C=(C, c), nsample=(nsample, k))
    packed.fill("out", out, grouped)
    return 1


def group_points_grad_wrapper(
    B: int,
    M: int,
    C: int,
    N: int,
    nsample: int,
    grad_out: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    features_batch_cnt: Tensor,
    grad_features: Tensor,
) -> int:
    """Adds to `grad_features`."""
    b = len(tensor("idx_batch_cnt", idx_batch_cnt, "B"))
    m, c, k = tensor("grad_out", grad_out, "M", "C", "nsample").shape
    n = len(tensor("grad_features", grad_features, "N", "C"))
    packed.check_sizes(B=(B, b), M=(M, m), C=(C, c), N=(N, n), nsample=(nsample, k))
    stacked.add_group_gradient(
        grad_out, idx, idx_batch_cnt, features_batch_cnt, grad_features, False
    )
    return 1


def three_nn_wrapper(
    unknown: Tensor,
    unknown_batch_cnt: Tensor,
    known: Tensor,
    known_batch_cnt: Tensor,
    dist2: Tensor,
    idx: Tensor,
) -> None:
    """Indices are rows of `known`. A missing neighbour is inf, at its cloud's first row."""
    query, points = packed.points3("unknown", unknown), packed.points3("known", known)
    query_ptr, ptr = stacked.divisions(
        "unknown_batch_cnt", unknown_batch_cnt, "known_batch_cnt", known_batch_cnt, points
    )
    distances, rows = knn(query, points, 3, query_ptr=query_ptr, ptr=ptr)
    packed.fill("idx", idx, torch.maximum(rows, stacked.first_rows(query_ptr, ptr, len(query))))
    packed.fill("dist2", dist2, distances)


def three_interpolate_wrapper(features: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    packed.fill("out", out, interpolate_rows(features, idx, weight))


def three_interpolate_grad_wrapper(
    grad_out: Tensor, idx: Tensor, weight: Tensor, grad_features: Tensor
) -> None:
    """Adds to `grad_features`."""
    n, c = tensor("grad_out", grad_out, "N", "C").shape
    _C.interpolation_backward_cuda(n, c, 3, grad_out, idx, weight, grad_features)
