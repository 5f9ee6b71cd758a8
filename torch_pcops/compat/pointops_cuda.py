"""The older form of pointops' compiled module, as in Point Transformer and openpoints."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer
from torch_pcops._ops.neighbors import ball_query
from torch_pcops.compat._shared import packed, stacked
from torch_pcops.compat.pointops import _C, _search
from torch_pcops.compat.pointops._C import (
    aggregation_backward_cuda,
    aggregation_forward_cuda,
    grouping_backward_cuda,
    grouping_forward_cuda,
    interpolation_backward_cuda,
    interpolation_forward_cuda,
    subtraction_backward_cuda,
    subtraction_forward_cuda,
)

__all__ = [
    "aggregation_backward_cuda",
    "aggregation_forward_cuda",
    "ballquery_cuda",
    "furthestsampling_cuda",
    "grouping_backward_cuda",
    "grouping_forward_cuda",
    "interpolation_backward_cuda",
    "interpolation_forward_cuda",
    "knnquery_cuda",
    "subtraction_backward_cuda",
    "subtraction_forward_cuda",
]

furthestsampling_cuda = _C.farthest_point_sampling_cuda


def knnquery_cuda(
    m: int,
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor,
    offset: Tensor,
    new_offset: Tensor,
    idx: Tensor,
    dist2: Tensor,
) -> None:
    """A missing neighbour is its cloud's first point, at a squared distance of 1e10."""
    clouds = _search.search(xyz, offset, new_xyz, new_offset)
    packed.check_sizes(m=(m, len(clouds.query)))
    distances, rows = _search.nearest(nsample, clouds)
    packed.fill("idx", idx, rows.maximum(stacked.first_rows(clouds.query_ptr, clouds.ptr, m)))
    packed.fill("dist2", dist2, distances)


def ballquery_cuda(
    m: int,
    radius: float,
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor,
    offset: Tensor,
    new_offset: Tensor,
    idx: Tensor,
) -> int:
    """Pads each ball with its first point, and leaves the row of an empty ball as it is."""
    query, points, query_ptr, ptr = _search.search(xyz, offset, new_xyz, new_offset)
    packed.check_sizes(m=(m, len(query)))
    rows = ball_query(
        query, points, radius, integer("nsample", nsample), query_ptr=query_ptr, ptr=ptr
    )
    idx, first = packed.buffer("idx", idx, rows), rows[:, :1]
    idx.copy_(torch.where(first < 0, idx, rows.maximum(first)))
    return 1
