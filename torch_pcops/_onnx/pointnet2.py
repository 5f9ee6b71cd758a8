"""The habits of the PointNet++ extensions in ONNX: see csrc/pcops/compat/pointnet2.h."""

import torch
from torch import Tensor

from torch_pcops._onnx.neighbors import ball_query, knn
from torch_pcops._onnx.parts import (
    as_batch,
    counting,
    finite_only,
    form_of,
    padded,
    squared_distances,
)
from torch_pcops._onnx.sampling import take_samples


def _tie_order(size: int, threads: int, like: Tensor) -> Tensor:
    """The points in the order in which they win ties: by their thread's bits, lowest bit first."""
    points = counting(size, like)
    powers = 2 ** counting(threads.bit_length() - 1, like)
    bits = (points[:, None] // powers % 2).where(2 * powers <= size, 0)
    return (bits * powers.flip(0)).sum(1).topk(size, largest=False).indices


@form_of("legacy_sample")
def _sample(xyz: Tensor, npoint: int, threads: int, skip_origin: bool) -> Tensor:
    order = _tie_order(xyz.shape[1], threads, xyz)
    points, clouds = as_batch(xyz.index_select(1, order), None, None)
    clouds = finite_only(points, clouds)
    eligible = clouds
    if skip_origin:
        eligible = clouds.where(squared_distances(points, points.new_zeros(3)).double() > 1e-3, -1)
    slots = counting(npoint, xyz)
    starts = slots.new_full((xyz.shape[0], npoint), -1)
    opening = clouds.where(order == 0, eligible)  # point 0 is never skipped as the first sample
    picks, best = take_samples(points, opening, torch.zeros_like(slots), starts)
    # A cloud with no distinct point left repeats its first eligible one.
    first = padded(eligible.float(), 1, 1, -1).topk(1).indices
    return padded(order, 0, 1, 0)[picks.where(best > 0, first)].int()


@form_of("legacy_ball_query")
def _balls(
    new_xyz: Tensor, xyz: Tensor, min_radius: float, radius: float, nsample: int, coincident: bool
) -> Tensor:
    idx = ball_query(new_xyz, xyz, radius, nsample, min_radius, None, None, coincident)
    return idx.where(idx >= 0, idx[..., :1]).clamp(min=0).int()


@form_of("legacy_knn")
def _nearest(
    query: Tensor, points: Tensor, k: int, root: bool, transposed: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    dist, idx = knn(query, points, k, None, None)
    # Every caller goes on with 1 / (dist + 1e-8), from which the exporter's optimiser removes the
    # sum as if it added 0. This floor keeps the weights of coincident points finite.
    dist = dist.where(dist > 0, 1e-36)  # not clamp: ONNX Runtime would make inf finite
    dist, idx = (
        dist.sqrt() if root else dist,
        idx.clamp(min=0).to(torch.int64 if wide else torch.int32),
    )
    return (dist.mT.contiguous(), idx.mT.contiguous()) if transposed else (dist, idx)
