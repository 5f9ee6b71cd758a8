"""Sampling and neighbour search with the habits of the PointNet++ extensions.

They all give int32 indices, and none has a way to say "no neighbour".
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._arguments import coordinates, dense, tensor
from torch_pcops._neighbors import _ball_query, knn
from torch_pcops._operator import operator, raw
from torch_pcops._sampling import _furthest_point_sample_with_dist, furthest_point_sample

_fill_ranked = raw("legacy_rank")
_fill_unranked = raw("legacy_unrank")
fill_padded = raw("legacy_pad")

# pcops_padding
PAD_ZERO, PAD_FIRST, PAD_FIRST_OR_KEEP = range(3)
# The largest thread block of the old sampling kernels, which decides their ties.
POINTNET2_THREADS, MMCV_THREADS = 512, 1024


def cloud(name: str, value: Any) -> Tensor:
    """`value` outside autograd, if it is a batch of 3D points."""
    if tensor(name, value, "B", "N", "3").shape[2] != 3:
        raise ValueError(f"{name} must have shape (B, N, 3), got {tuple(value.shape)}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must be of a floating type, got {value.dtype}")
    return value.detach() if value.requires_grad else value


def constant(name: str, value: Any, *dims: str) -> Tensor:
    """`value` outside autograd, for an input to which the original gave no gradient."""
    return value.detach() if tensor(name, value, *dims).requires_grad else value


def _new_indices(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.int32)


def sample_into(
    idx: Tensor | None, xyz: Tensor, npoint: int, threads: int, skip_origin: bool
) -> Tensor:
    xyz = coordinates("xyz", xyz, "B", "N", "3")
    ranked = torch.empty_like(xyz)
    _fill_ranked(xyz, threads, skip_origin, ranked)
    picks = furthest_point_sample(ranked, npoint)
    if idx is None:
        idx = _new_indices(picks)
    _fill_unranked(ranked, picks, threads, skip_origin, idx)
    return idx


@operator("legacy_sample(Tensor xyz, SymInt npoint, int threads, bool skip_origin) -> Tensor")
def sample(xyz: Tensor, npoint: int, threads: int, skip_origin: bool) -> Tensor:
    return sample_into(None, xyz, npoint, threads, skip_origin)


def sample_by_matrix(dist: Tensor, npoint: int) -> Tensor:
    picks = _furthest_point_sample_with_dist(constant("dist", dist, "B", "N", "N"), npoint)
    return pad(picks[:, None], PAD_ZERO)[:, 0]


def balls(
    new_xyz: Tensor, xyz: Tensor, min_radius: float, radius: float, nsample: int, coincident: bool
) -> Tensor:
    """Native balls. With `coincident`, a point at the query counts whatever the radii are."""
    query, points = cloud("new_xyz", new_xyz), cloud("xyz", xyz)
    return _ball_query(query, points, radius, nsample, min_radius, None, None, coincident)


@operator("legacy_pad(Tensor neighbors, int padding) -> Tensor")
def pad(neighbors: Tensor, padding: int) -> Tensor:
    neighbors = dense("neighbors", neighbors, "B", "M", "K")
    idx = _new_indices(neighbors)
    fill_padded(neighbors, padding, idx)
    return idx


def three_nearest(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances and native indices."""
    return knn(cloud("unknown", unknown), cloud("known", known), 3)


class IndexFunction(Function):
    """The base of the originals' Functions whose outputs have no gradient."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def without_gradient(ctx: Any, outputs: Any) -> Any:
    ctx.mark_non_differentiable(*(outputs if isinstance(outputs, tuple) else (outputs,)))
    return outputs
