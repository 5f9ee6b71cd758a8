"""Sampling and neighbour search. Indices are int32 rows of the whole batch, and -1 is none."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_pcops._core.arguments import coordinates, integer, tensor
from torch_pcops._core.operator import raw
from torch_pcops._ops.neighbors import knn
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops.compat._shared import packed

_fill_thinned = raw("pointops_thin")

# The squared distance of a missing neighbour.
FAR = 1e10
# Points whose squared distance is at most 1e-5 belong to every ball. They lie within this.
_CORE_RADIUS = 0.0032


class Search(NamedTuple):
    query: Tensor
    points: Tensor
    query_ptr: Tensor
    ptr: Tensor


def _ptr(name: str, offset: Tensor, points: Tensor) -> Tensor:
    if tensor(name, offset, "B").device != points.device:
        raise ValueError(f"{name} must be on {points.device} like xyz, got {offset.device}")
    # The original casts its offsets, and some programs build them as floats.
    return packed.ptr_of_ends(name, offset.long() if offset.is_floating_point() else offset)


def search(
    xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> Search:
    """Unless both `new_xyz` and `new_offset` are given, the points search themselves."""
    points = packed.points3("xyz", xyz)
    ptr = _ptr("offset", offset, points)
    if new_xyz is None or new_offset is None:
        if new_xyz is not None and packed.points3("new_xyz", new_xyz).shape != points.shape:
            raise ValueError("new_xyz needs new_offset")
        return Search(points, points, ptr, ptr)
    query = points if new_xyz is xyz else packed.points3("new_xyz", new_xyz)
    if query.device != points.device:
        raise ValueError(f"new_xyz must be on {points.device} like xyz, got {query.device}")
    query_ptr = ptr if new_offset is offset else _ptr("new_offset", new_offset, points)
    if query_ptr.shape != ptr.shape:
        sizes = f"{len(offset)} and {len(new_offset)}"
        raise ValueError(f"offset and new_offset must end the same number of clouds, got {sizes}")
    return Search(query, points, query_ptr, ptr)


def nearest(nsample: int, clouds: Search) -> tuple[Tensor, Tensor]:
    """Squared distances and int64 indices."""
    query, points, query_ptr, ptr = clouds
    dist2, idx = knn(query, points, integer("nsample", nsample), query_ptr=query_ptr, ptr=ptr)
    return dist2.nan_to_num_(posinf=FAR), idx


def balls(
    nsample: int, max_radius: float, min_radius: float, clouds: Search, order: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Squared distances and indices: of each ball's first points in `order`, or else spread out."""
    k = integer("nsample", nsample)
    low, high = (
        packed.radius_of("min_radius", min_radius),
        packed.radius_of("max_radius", max_radius),
    )
    if low >= high:
        raise ValueError(f"min_radius must be below max_radius, got {low} and {high}")
    query = coordinates("new_xyz", clouds.query, "M", "3")
    points = coordinates("xyz", clouds.points, "N", "3")
    packed.host_ptr("new_offset", clouds.query_ptr, len(query))
    if order is not None:
        points = gather_rows(points, order)
    all_count = order is not None and low == 0 and high >= _CORE_RADIUS
    idx = query.new_empty(len(query), k, dtype=torch.int32)
    dist2 = query.new_empty(len(query), k)
    for rows, table in packed.whole_balls(
        query,
        points,
        max(high, _CORE_RADIUS),
        *clouds[2:],
        max(4 * k, 64),
        k if all_count else len(points),
    ):
        if len(rows) == len(query):
            _fill_thinned(points, query, table, low, high, order is None, idx, dist2)
            continue
        part = idx.new_empty(len(rows), k), dist2.new_empty(len(rows), k)
        _fill_thinned(points, query[rows], table, low, high, order is None, *part)
        idx[rows], dist2[rows] = part
    if order is not None:
        idx = torch.constant_pad_nd(order.int(), (0, 1), -1)[idx]
    return dist2, idx


def samples(xyz: Tensor, offset: Tensor, new_offset: Tensor, total: int | None = None) -> Tensor:
    xyz = packed.points3("xyz", xyz)
    ptr, sample_ptr = _ptr("offset", offset, xyz), _ptr("new_offset", new_offset, xyz)
    total = int(sample_ptr[-1]) if total is None else total
    return packed.sample(xyz, ptr, sample_ptr, total, None, False)


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """(new_offset[-1],) samples, from each cloud's first point. Reading that size synchronises."""
    return samples(xyz, offset, new_offset)


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(M, nsample) indices and distances, nearest first. A missing neighbour is -1 at 1e5."""
    dist2, idx = nearest(nsample, search(xyz, offset, new_xyz, new_offset))
    return idx.int(), dist2.sqrt_()


def ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `knn_query`, for points taken at even steps from all those of a ball, shuffled."""
    dist2, idx = balls(nsample, max_radius, min_radius, search(xyz, offset, new_xyz, new_offset))
    return idx, dist2.sqrt_()


def random_ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `knn_query`, for each ball's first points in one random order of its cloud."""
    clouds = search(xyz, offset, new_xyz, new_offset)
    shuffled = torch.randperm(len(xyz), device=clouds.ptr.device)
    order = shuffled[packed.cloud_of_rows(clouds.ptr, len(xyz))[shuffled].argsort(stable=True)]
    dist2, idx = balls(nsample, max_radius, min_radius, clouds, order)
    return idx, dist2.sqrt_()
