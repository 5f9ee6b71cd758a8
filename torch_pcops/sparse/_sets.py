"""Sparse tensors as sets of voxels: merging them, and looking voxels up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.sparse._assemble import first_of, require_alike
from torch_pcops.sparse._coords import POINT, as_coords, link_voxels, voxel_table
from torch_pcops.sparse._tensor import SparseTensor, require_sparse


def check_reduce(reduce: str) -> None:
    if reduce not in ("sum", "mean", "max", "first"):
        raise ValueError(f"reduce must be 'sum', 'mean', 'max' or 'first', got {reduce!r}")


def merge_rows(feats: Tensor, first: Tensor, inverse: Tensor, reduce: str) -> Tensor:
    """Pools rows into the voxels that :func:`link_voxels` found for them through `POINT`."""
    if reduce != "first":
        return reduce_scattered(feats, inverse, first.shape[1], reduce=reduce)
    return gather_rows(feats, first[0])


def _merged(like: SparseTensor, feats: Tensor, coords: Tensor, reduce: str) -> SparseTensor:
    check_reduce(reduce)
    voxels, first, inverse = link_voxels(coords, POINT, False, True, (), True)
    return like._replaced(voxels, merge_rows(feats, first, inverse, reduce), "|")


def coalesce(x: SparseTensor, reduce: str = "sum") -> SparseTensor:
    """Merges the rows that share a voxel, and sorts the voxels. Synchronises once.

    Args:
        x: a tensor whose voxels may repeat.
        reduce: "sum", "mean", "max" or "first", as for :func:`voxelize`.

    Example:
        >>> coords = torch.tensor([[0, 5, 0, 0], [0, 1, 0, 0], [0, 5, 0, 0]])
        >>> coalesce(SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coords)).feats.tolist()
        [[2.0], [5.0]]
    """
    require_sparse("x", x)
    return _merged(x, x._checked(x.feats), x.coords, reduce)


def union(tensors: Sequence[SparseTensor], reduce: str = "sum") -> SparseTensor:
    """The sorted voxels of any of the tensors, with the features of those that meet there merged.

    It synchronises once. A transposed layer returns to the voxels that the first came down from.

    Args:
        tensors: with the same stride, shape and channels.
        reduce: as for :func:`coalesce`, over the tensors that have the voxel.

    Example:
        >>> x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> y = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1, 0, 0], [0, 2, 0, 0]]))
        >>> union([x, y]).feats.tolist()
        [[1.0], [2.0], [1.0]]
    """
    first = first_of("tensors", tensors)
    for i, x in enumerate(tensors):
        require_alike(f"tensors[{i}]", first, x)
    feats = torch.cat([x._checked(x.feats) for x in tensors])
    out = _merged(first, feats, torch.cat([x.coords for x in tensors]), reduce)
    out._level.batch_size = max([x._level.batch_size or 0 for x in tensors]) or None
    return out


def lookup(x: SparseTensor, coords: Tensor | SparseTensor) -> Tensor:
    """(M,) int64: the row of `x` at each voxel, or -1. :func:`gather_rows` reads their features.

    Args:
        x: the voxels to search.
        coords: (M, 4) voxels in units of the stride of `x`, which may repeat, or a tensor on them.

    Example:
        >>> x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> lookup(x, torch.tensor([[0, 1, 0, 0], [1, 1, 0, 0]]))
        tensor([ 1, -1])
    """
    require_sparse("x", x)
    if isinstance(coords, SparseTensor):
        if coords.stride != x.stride:
            raise ValueError(f"coords must have stride {x.stride} like x, got {coords.stride}")
        coords = coords.coords
    queries = as_coords("coords", coords)
    if queries.device != x.coords.device:
        raise ValueError(f"coords must be on {x.coords.device} like x, got {queries.device}")
    return voxel_table(x.coords, queries, POINT, False)[0].long()
