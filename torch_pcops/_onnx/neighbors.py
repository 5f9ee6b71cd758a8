"""Neighbour search in ONNX: a loop that compares a block of queries with every point."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pcops._onnx.parts import (
    as_batch,
    counting,
    finite_only,
    first_indices,
    form_of,
    padded,
    scan,
    squared_distances,
)

# Queries in each step, which bounds the memory to this many distances for each point.
_BLOCK = 32


def _search(
    select: Callable[[Tensor, Tensor, int], Sequence[Tensor]],
    query: Tensor,
    points: Tensor,
    k: int,
    query_lengths: Tensor | None,
    lengths: Tensor | None,
    query_ptr: Tensor | None = None,
    ptr: Tensor | None = None,
    max_points: int | None = None,
) -> list[Tensor]:
    """What ``select(distances, allowed, k)`` gives for every query, as (B, M, k) or (M, k)."""
    queries, query_clouds = as_batch(query, query_lengths, query_ptr)
    points, clouds = as_batch(points, lengths, ptr)
    query_clouds, clouds = finite_only(queries, query_clouds), finite_only(points, clouds)

    def step(rows: Tensor, *shared: Tensor) -> list[Tensor]:
        queries, query_clouds, points, clouds, slots = shared
        own = query_clouds.index_select(1, rows)[..., None]
        distances = squared_distances(queries.index_select(1, rows)[:, :, None], points[:, None])
        return [*select(distances, (own == clouds[:, None]) & (own >= 0), slots.shape[0])]

    # Rows past the end repeat an added query. Tracing would take a count of one block for constant.
    size = queries.shape[1]
    rows = counting(size // _BLOCK + 2, points)[:, None] * _BLOCK + counting(_BLOCK, points)
    shared = [padded(queries, 1, 1, 0), padded(query_clouds, 1, 1, -1), points, clouds]
    blocks = scan(step, [], [rows.clamp(max=size)], [*shared, counting(k, points)])
    rows = counting(size, points)
    found = [x.transpose(0, 1)[:, rows // _BLOCK, rows % _BLOCK] for x in blocks]
    return found if query.dim() == 3 else [x[0] for x in found]


def _nearest_of(distances: Tensor, allowed: Tensor, k: int) -> list[Tensor]:
    # A distance that overflows still ranks before a point that is not allowed.
    most = torch.finfo(distances.dtype).max
    keys = padded(distances.clamp(max=most).where(allowed, math.inf), 2, k, math.inf)
    keys, idx = keys.topk(k, largest=False)
    return [keys.where(keys < most, math.inf), idx.where(keys <= most, -1)]


@form_of("knn")
def knn(query: Tensor, points: Tensor, k: int, *sizes: Any) -> tuple[Tensor, Tensor]:
    dist2, idx = _search(_nearest_of, query, points, k, *sizes)
    return dist2, idx


@form_of("nearest_neighbor")
def _nearest(query: Tensor, points: Tensor, *sizes: Any) -> tuple[Tensor, Tensor]:
    dist2, idx = knn(query, points, 1, *sizes)
    return dist2[..., 0], idx[..., 0]


@form_of("ball_query")
def ball_query(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    min_radius: float,
    query_lengths: Tensor | None,
    lengths: Tensor | None,
    keep_coincident: bool,
    *packing: Any,
) -> Tensor:
    def select(distances: Tensor, allowed: Tensor, k: int) -> list[Tensor]:
        low, high = (distances.new_full((), value) for value in (min_radius, radius))
        inside = (distances >= low * low) & (distances < high * high)
        return [
            first_indices(allowed & (inside | (distances == 0) if keep_coincident else inside), k)
        ]

    return _search(select, query, points, k, query_lengths, lengths, *packing)[0]


def _chamfer_side(
    points: Tensor, lengths: Tensor | None, ptr: Tensor | None, dist2: Tensor, idx: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each cloud: the sum of its distances, the weight of one, and whether it has diverged."""
    points, clouds = as_batch(points, lengths, ptr)
    found = idx.reshape(clouds.shape) >= 0
    terms = dist2.reshape(clouds.shape).double().where(found, 0)
    infinite = (points.abs() == math.inf).any(2) & (clouds >= 0)
    flags = found, infinite, clouds >= 0, finite_only(points, clouds) >= 0
    columns = torch.stack([terms, *(flag.double() for flag in flags)], 2)
    if ptr is None:
        sums = columns.sum(1)
    else:
        zeros = columns.new_zeros(ptr.shape[0] - 1, columns.shape[2])
        sums = zeros.scatter_add(0, clouds[0, :, None].expand_as(columns[0]), columns[0])
    total, count, infinite, present, finite = sums.unbind(1)
    return total, (1 / count).where(count > 0, 0), (infinite > 0) | ((present > 0) & (finite == 0))


@form_of("chamfer_distance")
def _chamfer(
    a: Tensor,
    b: Tensor,
    a_lengths: Tensor | None,
    b_lengths: Tensor | None,
    a_ptr: Tensor | None = None,
    b_ptr: Tensor | None = None,
    max_points: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a_dist2, a_idx = _nearest(a, b, a_lengths, b_lengths, a_ptr, b_ptr)
    b_dist2, b_idx = _nearest(b, a, b_lengths, a_lengths, b_ptr, a_ptr)
    sides = (
        _chamfer_side(a, a_lengths, a_ptr, a_dist2, a_idx),
        _chamfer_side(b, b_lengths, b_ptr, b_dist2, b_idx),
    )
    totals, weights, diverged = map(torch.stack, zip(*sides, strict=True))
    weights = weights.where(~diverged.any(0), math.nan)
    return (totals * weights).sum(0).to(a_dist2.dtype), a_idx, b_idx, weights.to(a_dist2.dtype)
