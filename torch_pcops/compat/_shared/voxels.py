"""Hashing and voxelization, as the compiled modules of torchsparse 1.1 to 1.4 have them."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import (
    constant,
    contiguous,
    coordinates,
    integer,
    optional_contiguous,
    tensor,
)
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.reduce import reduce_gathered, reduce_scattered

_fill_hashes = raw("torchsparse_hash")
_fill_positions = raw("torchsparse_find")
_fill_counts = raw("torchsparse_count")
_fill_inverses = raw("torchsparse_inverse_counts")
_fill_weights = raw("torchsparse_weights")
_fill_pairs = raw("torchsparse_pairs")


@operator("legacy_hash(Tensor coords, Tensor? offsets) -> Tensor")
def _hash(coords: Tensor, offsets: Tensor | None) -> Tensor:
    coords = contiguous("coords", coords, "N", "4")
    offsets = optional_contiguous("offsets", offsets, "K", "3")
    moves = () if offsets is None else (offsets.shape[0],)
    hashes = coords.new_empty((*moves, coords.shape[0]), dtype=torch.int64)
    _fill_hashes(coords, offsets, hashes)
    return hashes


@operator("legacy_find(Tensor queries, Tensor references, Tensor? values) -> Tensor")
def find(queries: Tensor, references: Tensor, values: Tensor | None) -> Tensor:
    """Each query's first position in `references`, or -1; given `values`, its value + 1, or 0."""
    queries, references = (
        contiguous("queries", queries, "M"),
        contiguous("references", references, "N"),
    )
    found = torch.empty_like(queries, dtype=torch.int64)
    _fill_positions(queries, references, optional_contiguous("values", values, "N"), found)
    return found


@operator("legacy_count(Tensor idx, SymInt num) -> Tensor")
def _count(idx: Tensor, num: int) -> Tensor:
    idx = contiguous("idx", idx, "N")
    counts = idx.new_empty(integer("num", num), dtype=torch.int32)
    _fill_counts(idx, counts)
    return counts


@operator("legacy_share(Tensor idx, Tensor counts, bool wide) -> Tensor")
def _inverse_counts(idx: Tensor, counts: Tensor, wide: bool) -> Tensor:
    idx, counts = contiguous("idx", idx, "N"), contiguous("counts", counts, "V")
    inverses = idx.new_empty((1, idx.shape[0]), dtype=torch.float64 if wide else torch.float32)
    _fill_inverses(idx, counts, inverses)
    return inverses


@operator("legacy_weigh(Tensor coords, Tensor idx_query, float scale) -> Tensor")
def corner_weights(coords: Tensor, idx_query: Tensor, scale: float) -> Tensor:
    coords = coordinates("coords", coords, "N", "4")
    weights = coords.new_empty(8, coords.shape[0])
    _fill_weights(coords, contiguous("idx_query", idx_query, "8", "N"), scale, weights)
    return weights


def hash_voxels(idx: Tensor) -> Tensor:
    """(N, 4) int32 -> (N,) int64."""
    return _hash(idx, None)


def hash_neighbors(idx: Tensor, kernel_offset: Tensor) -> Tensor:
    """(N, 4), (K, 3) int32 -> (K, N) int64: the hash of each voxel moved by each offset."""
    return _hash(idx, tensor("offsets", kernel_offset, "K", "3"))


def query(hash_query: Tensor, hash_target: Tensor, idx_target: Tensor) -> Tensor:
    """For each of (M,) queries, 1 + the `idx_target` of the target that it equals, or 0."""
    return find(hash_query, hash_target, tensor("idx_target", idx_target, "N"))


def count(idx: Tensor, s: int) -> Tensor:
    """(N,) -> (s,) int32: a histogram that skips negative indices."""
    return _count(idx, s)


def convert_map(nmap: Tensor, idx_batch: Tensor, idx_point: Tensor) -> Tensor:
    """(P, 2) int32: the pairs (nmap[k, o], o) for k in `idx_batch` and o in `idx_point`."""
    nmap = contiguous("nmap", nmap, "K", "N")
    idx_batch, idx_point = (
        contiguous("idx_batch", idx_batch, "P"),
        contiguous("idx_point", idx_point, "P"),
    )
    pairs = nmap.new_empty((idx_point.shape[0], 2), dtype=torch.int32)
    _fill_pairs(nmap, idx_batch, idx_point, pairs)
    return pairs


def _require_rows(name: str, value: Any, rows: int, why: str) -> None:
    if tensor(name, value, "rows", "C").shape[0] != rows:
        raise ValueError(f"{name} must have {rows} rows, {why}, got {value.shape[0]}")


def voxelize(inputs: Tensor, idx: Tensor, counts: Tensor) -> Tensor:
    """(N, C), (N,), (V,) -> (V, C): each voxel's sum over its count. Index -1 is skipped."""
    _require_rows("feats", inputs, tensor("idx", idx, "N").shape[0], "one for each index")
    inverses = _inverse_counts(idx, counts, inputs.dtype is torch.float64)
    return reduce_scattered(inputs, idx[None], counts.shape[0], inverses)


def voxelize_backward(top_grad: Tensor, idx: Tensor, counts: Tensor, n: int) -> Tensor:
    """(V, C) -> (n, C)."""
    _require_rows("top_grad", top_grad, tensor("counts", counts, "V").shape[0], "as counts has")
    if tensor("idx", idx, "N").shape[0] != integer("n", n):
        raise ValueError(f"n must be the {idx.shape[0]} points of idx, got {n}")
    return reduce_gathered(
        top_grad, idx[None], _inverse_counts(idx, counts, top_grad.dtype is torch.float64)
    )


def _corners(indices: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    weight = constant("weights", weight, "N", "8")
    if tensor("indices", indices, "N", "8").shape[1] != 8 or weight.shape != indices.shape:
        raise ValueError(
            "indices and weights must both have shape (N, 8), got "
            f"{tuple(indices.shape)} and {tuple(weight.shape)}"
        )
    return indices.T, weight.T


def devoxelize(feat: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """(V, C), (N, 8), (N, 8) -> (N, C): weighted sums. Index -1 is skipped."""
    return reduce_gathered(feat, *_corners(indices, weight))


def devoxelize_backward(top_grad: Tensor, indices: Tensor, weight: Tensor, n: int) -> Tensor:
    """(N, C) -> (n, C)."""
    table, weights = _corners(indices, weight)
    return reduce_scattered(top_grad, table, integer("n", n), weights)
