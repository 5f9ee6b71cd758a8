"""The functions that fill their caller's buffers, shared by mmdetection3d and OpenPCDet.

Each takes its sizes first, and they must be those of the tensors. Buffers must be contiguous;
inputs need not be. The gradient functions add to their buffer. Those that returned 1 still do.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import coordinates, number, tensor
from torch_pcops._core.torch_internals import is_deterministic
from torch_pcops._ops import gather
from torch_pcops.compat._shared import pointnet2
from torch_pcops.compat._shared.forks import knn_from_one

# What the old k-nearest-neighbour kernel reports for a missing neighbour.
_NO_NEIGHBOR = 1e10
_ACCUMULATE = True


def _sized(name: str, value: Any, dims: str, *sizes: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.shape != sizes:
        raise ValueError(f"{name} must have shape ({dims}) = {sizes}, got {tuple(value.shape)}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")
    return value


def _input(name: str, value: Any, dims: str, *sizes: int) -> Tensor:
    return _sized(name, value, dims, *sizes).contiguous()


def _fill_nearest(
    query: Tensor, points: Tensor, missing: float, dist2: Tensor, idx: Tensor
) -> None:
    pointnet2.fill_nearest(*pointnet2.widened(query, points), missing, False, False, dist2, idx)


def gather_points_wrapper(
    b: int, c: int, n: int, npoints: int, points: Tensor, idx: Tensor, out: Tensor
) -> int:
    gather.fill_gathered(
        _input("points", points, "b, c, n", b, c, n),
        _input("idx", idx, "b, npoints", b, npoints),
        _sized("out", out, "b, c, npoints", b, c, npoints),
    )
    return 1


def gather_points_grad_wrapper(
    b: int, c: int, n: int, npoints: int, grad_out: Tensor, idx: Tensor, grad_points: Tensor
) -> int:
    gather.fill_gather_sums(
        _input("grad_out", grad_out, "b, c, npoints", b, c, npoints),
        _input("idx", idx, "b, npoints", b, npoints),
        is_deterministic(),
        _sized("grad_points", grad_points, "b, c, n", b, c, n),
        _ACCUMULATE,
    )
    return 1


def group_points_wrapper(
    b: int, c: int, n: int, npoints: int, nsample: int, points: Tensor, idx: Tensor, out: Tensor
) -> int:
    gather.fill_grouped(
        _input("points", points, "b, c, n", b, c, n),
        _input("idx", idx, "b, npoints, nsample", b, npoints, nsample),
        _sized("out", out, "b, c, npoints, nsample", b, c, npoints, nsample),
    )
    return 1


def group_points_grad_wrapper(
    b: int,
    c: int,
    n: int,
    npoints: int,
    nsample: int,
    grad_out: Tensor,
    idx: Tensor,
    grad_points: Tensor,
) -> int:
    gather.fill_group_sums(
        _input("grad_out", grad_out, "b, c, npoints, nsample", b, c, npoints, nsample),
        _input("idx", idx, "b, npoints, nsample", b, npoints, nsample),
        is_deterministic(),
        _sized("grad_points", grad_points, "b, c, n", b, c, n),
        _ACCUMULATE,
    )
    return 1


def three_interpolate_wrapper(
    b: int, c: int, m: int, n: int, points: Tensor, idx: Tensor, weight: Tensor, out: Tensor
) -> None:
    gather.fill_interpolated(
        _input("points", points, "b, c, m", b, c, m),
        _input("idx", idx, "b, n, 3", b, n, 3),
        gather.weights_for(points, weight),
        _sized("out", out, "b, c, n", b, c, n),
    )


def three_interpolate_grad_wrapper(
    b: int,
    c: int,
    n: int,
    m: int,
    grad_out: Tensor,
    idx: Tensor,
    weight: Tensor,
    grad_points: Tensor,
) -> None:
    gather.fill_weighted_sums(
        _input("grad_out", grad_out, "b, c, n", b, c, n),
        _input("idx", idx, "b, n, 3", b, n, 3),
        gather.weights_for(grad_out, weight),
        is_deterministic(),
        _sized("grad_points", grad_points, "b, c, m", b, c, m),
        _ACCUMULATE,
    )


def furthest_point_sampling_wrapper(
    b: int, n: int, m: int, points: Tensor, temp: Tensor, idx: Tensor
) -> int:
    """`temp` was the old kernel's scratch, and is neither read nor written."""
    _sized("points", points, "b, n, 3", b, n, 3)
    _sized("temp", temp, "b, n", b, n)
    xyz = coordinates("points", points, "b", "n", "3")
    pointnet2.fill_samples(xyz, pointnet2.MMCV_THREADS, False, _sized("idx", idx, "b, m", b, m))
    return 1


def furthest_point_sampling_with_dist_wrapper(
    b: int, n: int, m: int, points: Tensor, temp: Tensor, idx: Tensor
) -> int:
    """`points` is a matrix of distances. `temp` is neither read nor written."""
    _sized("temp", temp, "b, n", b, n)
    _sized("idx", idx, "b, m", b, m)
    samples = pointnet2.sample_by_matrix(_sized("points", points, "b, n, n", b, n, n), m)
    if idx.dtype != torch.int32:
        raise TypeError(f"idx must be int32, got {idx.dtype}")
    if idx.device != samples.device or not idx.is_contiguous():
        raise ValueError(f"idx must be a contiguous tensor on {samples.device}")
    idx.copy_(samples)
    return 1


def fill_balls(
    sizes: tuple[int, int, int, int],
    radii: tuple[float, float],
    coincident: bool,
    new_xyz: Tensor,
    xyz: Tensor,
    idx: Tensor,
) -> int:
    """Pads each ball with its first point, and leaves the row of an empty ball as it is."""
    b, n, m, nsample = sizes
    _sized("new_xyz", new_xyz, "b, m, 3", b, m, 3)
    _sized("xyz", xyz, "b, n, 3", b, n, 3)
    _sized("idx", idx, "b, m, nsample", b, m, nsample)
    low, high = number("min_radius", radii[0]), number("radius", radii[1])
    pointnet2.fill_balls(*pointnet2.widened(new_xyz, xyz), low, high, coincident, True, idx)
    return 1


def three_nn_wrapper(
    b: int, n: int, m: int, unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor
) -> None:
    """A missing neighbour is inf at index 0."""
    _sized("dist2", dist2, "b, n, 3", b, n, 3)
    _sized("idx", idx, "b, n, 3", b, n, 3)
    _sized("unknown", unknown, "b, n, 3", b, n, 3)
    _fill_nearest(unknown, _sized("known", known, "b, m, 3", b, m, 3), math.inf, dist2, idx)


def knn_wrapper(
    b: Any,
    n: int,
    m: Any,
    nsample: int,
    xyz: Tensor,
    new_xyz: Any,
    idx: Any = None,
    dist2: Any = None,
) -> None:
    """A missing neighbour is 1e10 at index 0.

    mmdetection3d 0.12 and 0.13 call it as ``(ref, n, query, m, idx, k)``, for one cloud: (D, n) and
    (D, m) fill the int64 `idx` (k, m), counting from 1.
    """
    if isinstance(b, Tensor) and idx is None:
        return _knn_of_one_cloud(b, n, m, nsample, xyz, new_xyz)
    _sized("idx", idx, "b, m, nsample", b, m, nsample)
    _sized("dist2", dist2, "b, m, nsample", b, m, nsample)
    _sized("new_xyz", new_xyz, "b, m, 3", b, m, 3)
    _fill_nearest(new_xyz, _sized("xyz", xyz, "b, n, 3", b, n, 3), _NO_NEIGHBOR, dist2, idx)


def _knn_of_one_cloud(ref: Tensor, n: int, query: Tensor, m: int, idx: Tensor, k: int) -> None:
    dims = tensor("ref", ref, "D", "n").shape[0]
    ref, query = _sized("ref", ref, "D, n", dims, n), _sized("query", query, "D, m", dims, m)
    knn_from_one(ref[None], query[None], _sized("idx", idx, "k, m", k, m)[None])
