"""The stacked PointNet++ operators of OpenPCDet and mmcv, whose `*_batch_cnt` hold clouds' sizes.

The indices of a ball or a group count within their cloud.
"""

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops._ops.neighbors import ball_query
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.segments import segment_reduce
from torch_pcops.compat._shared import packed


def divisions(
    name: str, counts: Tensor, other_name: str, other_counts: Tensor, like: Tensor
) -> tuple[Tensor, Tensor]:
    """The `ptr` of two batches of as many clouds, on the device of `like`."""
    ptrs = packed.ptr_of_counts(name, counts), packed.ptr_of_counts(other_name, other_counts)
    if counts.shape != other_counts.shape or len(counts) == 0:
        sizes = f"{len(counts)} and {len(other_counts)}"
        raise ValueError(f"{name} and {other_name} must count the same clouds, got {sizes}")
    if not counts.device == other_counts.device == like.device:
        raise ValueError(f"{name} and {other_name} must be on {like.device}")
    return ptrs


def first_rows(query_ptr: Tensor, ptr: Tensor, queries: int) -> Tensor:
    """(queries, 1): where the points of each query's cloud start."""
    return ptr[packed.cloud_of_rows(query_ptr, queries), None]


def fill_balls(
    radius: float,
    nsample: int,
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    xyz: Tensor,
    xyz_batch_cnt: Tensor,
    idx: Tensor,
) -> None:
    """Pads each ball with its first point. An empty one gets -1 first, and keeps the rest."""
    query, points = packed.points3("new_xyz", new_xyz), packed.points3("xyz", xyz)
    query_ptr, ptr = divisions(
        "new_xyz_batch_cnt", new_xyz_batch_cnt, "xyz_batch_cnt", xyz_batch_cnt, points
    )
    rows = ball_query(
        query, points, radius, integer("nsample", nsample), query_ptr=query_ptr, ptr=ptr
    )
    idx, first = packed.buffer("idx", idx, rows), rows[:, :1]
    local = rows.maximum(first) - first_rows(query_ptr, ptr, len(query))
    empty = first < 0
    idx[:, :1].masked_fill_(empty, -1)
    idx.copy_(torch.where(empty, idx, local))


def _rows(
    idx: Tensor, idx_batch_cnt: Tensor, features_batch_cnt: Tensor, n: int, lenient: bool
) -> Tensor:
    """`idx` as rows of all `n` features.

    An index outside its cloud becomes -1 if the cloud is empty or `lenient`, and is otherwise a
    fault. So is every index if the counts do not add up to the rows.
    """
    idx = packed.indices("idx", idx, "M", "nsample")
    idx_ptr, ptr = divisions(
        "idx_batch_cnt", idx_batch_cnt, "features_batch_cnt", features_batch_cnt, idx
    )
    cloud = packed.cloud_of_rows(idx_ptr, len(idx))[:, None]
    sound = (idx_ptr[-1] == len(idx)) & (ptr[-1] == n)
    counts = features_batch_cnt[cloud]
    outside = torch.where(sound if lenient else sound & (counts == 0), -1, n)
    return torch.where((idx >= 0) & (idx < counts * sound), idx + ptr[cloud], outside)


def group(
    features: Tensor, features_batch_cnt: Tensor, idx: Tensor, idx_batch_cnt: Tensor, lenient: bool
) -> Tensor:
    """(N, C), (M, nsample) -> (M, C, nsample), as a transposed view."""
    n = len(tensor("features", features, "N", "C"))
    return gather_rows(features, _rows(idx, idx_batch_cnt, features_batch_cnt, n, lenient)).mT


def add_group_gradient(
    grad_out: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    features_batch_cnt: Tensor,
    grad_features: Tensor,
    lenient: bool,
) -> None:
    n = len(tensor("grad_features", grad_features, "N", "C"))
    rows = _rows(idx, idx_batch_cnt, features_batch_cnt, n, lenient)
    if tensor("grad_out", grad_out, "M", "C", "nsample").shape[::2] != rows.shape:
        shapes = f"{tuple(grad_out.shape)} and {tuple(rows.shape)}"
        raise ValueError(f"grad_out must be (M, C, nsample) for idx (M, nsample), got {shapes}")
    sums = segment_reduce(grad_out.detach().mT.flatten(0, 1), rows.flatten(), size=n)
    packed.add_to("grad_features", grad_features, sums)
