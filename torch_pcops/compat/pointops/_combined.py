"""A search followed by its grouping, and conversions of `offset`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer
from torch_pcops.compat._shared import packed
from torch_pcops.compat.pointops._features import grouping
from torch_pcops.compat.pointops._search import ball_query, knn_query, search


def _needed(**arguments: object) -> list[Any]:
    if missing := [name for name, value in arguments.items() if value is None]:
        raise ValueError(f"{' and '.join(missing)} must be given if idx is not")
    return list(arguments.values())


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """The grouped features and their indices, which are sought unless `idx` is given."""
    if idx is None:
        k, ends = _needed(nsample=nsample, offset=offset)
        idx, _ = knn_query(k, xyz, ends, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `knn_query_and_group`, within a ball."""
    if idx is None:
        k, radius, ends = _needed(nsample=nsample, max_radio=max_radio, offset=offset)
        idx, _ = ball_query(k, radius, min_radio, xyz, ends, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def _dilated_ranks(nsample: int, dilation: int, points: int) -> list[int]:
    """Which neighbours to keep. A cloud that is too small for the dilation is spanned evenly."""
    step: float = dilation + 1
    if points < 1 + (nsample - 1) * step:
        step = ((points - 1) / max(nsample - 1, 1) - 1) + 1  # rounded as in the original
    return [max(int(step * i), 0) for i in range(nsample)]


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Groups every (`dilation` + 1)-th neighbour. Without `with_feat`, returns only the indices."""
    if idx is None:
        nsample, dilation = integer("nsample", nsample, 1), integer("dilation", dilation)
        idx, _ = knn_query(1 + (nsample - 1) * (dilation + 1), xyz, offset, new_xyz, new_offset)
        clouds = search(xyz, offset, new_xyz, new_offset)
        bounds = itertools.pairwise(packed.host_ptr("offset", clouds.ptr, len(xyz)))
        ranks = [_dilated_ranks(nsample, dilation, end - first) for first, end in bounds]
        table = torch.tensor(ranks, dtype=torch.int64, device=idx.device).view(-1, nsample)
        idx = idx.gather(1, table[packed.cloud_of_rows(clouds.query_ptr, len(idx))])
    return (grouping(idx, feat, xyz, new_xyz, with_xyz), idx) if with_feat else idx


def offset2batch(offset: Tensor) -> Tensor:
    """Each row's cloud, as int64."""
    ptr = packed.ptr_of_ends("offset", offset)
    return packed.cloud_of_rows(ptr, packed.host_ptr("offset", ptr, int(ptr[-1]))[-1])


def batch2offset(batch: Tensor) -> Tensor:
    """Each cloud's end, as int32."""
    return packed.indices("batch", batch, "N").bincount().cumsum(0).int()
