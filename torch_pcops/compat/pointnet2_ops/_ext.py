"""The compiled module of `pointnet2_ops`, which VoteNet imports as `pointnet2._ext`."""

from torch import Tensor

from torch_pcops._core.arguments import constant
from torch_pcops._ops import gather
from torch_pcops.compat._shared import graspnet, pointnet2


def furthest_point_sampling(points: Tensor, nsamples: int) -> Tensor:
    """(B, N, 3) -> (B, nsamples). After index 0, points with x² + y² + z² <= 0.001 are skipped."""
    return pointnet2.sample(
        pointnet2.cloud("xyz", points), nsamples, pointnet2.POINTNET2_THREADS, True
    )


def ball_query(new_xyz: Tensor, xyz: Tensor, radius: float, nsample: int) -> Tensor:
    """(B, M, nsample): each ball padded with its first point, or all 0 if it is empty."""
    query, points = pointnet2.cloud("new_xyz", new_xyz), pointnet2.cloud("xyz", xyz)
    return pointnet2.balls(query, points, 0.0, radius, nsample, False)


def cylinder_query(
    new_xyz: Tensor, xyz: Tensor, rot: Tensor, radius: float, hmin: float, hmax: float, nsample: int
) -> Tensor:
    """GraspNet's: as `ball_query`, in float32 cylinders along column 0 of `rot` (B, M, 9)."""
    query, points = pointnet2.cloud("new_xyz", new_xyz), pointnet2.cloud("xyz", xyz)
    rot = constant("rot", rot, "B", "M", "9")
    return graspnet.cylinders(query, points, rot, radius, hmin, hmax, nsample)


def three_nn(unknowns: Tensor, knows: Tensor) -> list[Tensor]:
    """Squared distances and indices, each (B, N, 3). A missing neighbour is inf at index 0."""
    return list(pointnet2.three_nearest(unknowns, knows, False))


def gather_points(points: Tensor, idx: Tensor) -> Tensor:
    """(B, C, N), (B, M) -> (B, C, M)."""
    return gather.gather_points(points, idx)


def gather_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    """(B, C, M), (B, M) -> (B, C, n)."""
    return gather.gather_backward(grad_out, idx, n)


def group_points(points: Tensor, idx: Tensor) -> Tensor:
    """(B, C, N), (B, M, S) -> (B, C, M, S)."""
    return gather.group_points(points, idx)


def group_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    """(B, C, M, S), (B, M, S) -> (B, C, n)."""
    return gather.group_backward(grad_out, idx, n)


def three_interpolate(points: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """(B, C, M), (B, N, 3), (B, N, 3) -> (B, C, N)."""
    return gather.interpolate_points(points, idx, weight)


def three_interpolate_grad(grad_out: Tensor, idx: Tensor, weight: Tensor, m: int) -> Tensor:
    """(B, C, N), (B, N, 3), (B, N, 3) -> (B, C, m)."""
    return gather.interpolate_backward(grad_out, idx, weight, m)
