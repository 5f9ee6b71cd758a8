"""What the compiled modules of torchsparse 1.1 to 1.4 compute, under names of our own."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import coordinates, dense, integer, optional_dense, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.reduce import gather_rows, scatter_rows
from torch_pcops.compat._shared.pointnet2 import constant
from torch_pcops.sparse._convolve import _fill_output, _uses_tf32, weight_gradient
from torch_pcops.sparse._from_pairs import _checked_map
from torch_pcops.sparse._map import KernelMap

_fill_hashes = raw("torchsparse_hash")
_fill_positions = raw("torchsparse_find")
_fill_counts = raw("torchsparse_count")
_fill_inverses = raw("torchsparse_inverse_counts")
_fill_weights = raw("torchsparse_weights")
_fill_pairs = raw("torchsparse_pairs")


@operator("legacy_hash(Tensor coords, Tensor? offsets) -> Tensor")
def _hash(coords: Tensor, offsets: Tensor | None) -> Tensor:
    coords = dense("coords", coords, "N", "4")
    offsets = optional_dense("offsets", offsets, "K", "3")
    moves = () if offsets is None else (offsets.shape[0],)
    hashes = coords.new_empty((*moves, coords.shape[0]), dtype=torch.int64)
    _fill_hashes(coords, offsets, hashes)
    return hashes


@operator("legacy_find(Tensor queries, Tensor references, Tensor? values) -> Tensor")
def find(queries: Tensor, references: Tensor, values: Tensor | None) -> Tensor:
    """Each query's first position in `references`, or -1; given `values`, its value + 1, or 0."""
    queries, references = dense("queries", queries, "M"), dense("references", references, "N")
    found = torch.empty_like(queries, dtype=torch.int64)
    _fill_positions(queries, references, optional_dense("values", values, "N"), found)
    return found


@operator("legacy_count(Tensor idx, SymInt num) -> Tensor")
def _count(idx: Tensor, num: int) -> Tensor:
    idx = dense("idx", idx, "N")
    counts = idx.new_empty(integer("num", num), dtype=torch.int32)
    _fill_counts(idx, counts)
    return counts


@operator("legacy_share(Tensor idx, Tensor counts, bool wide) -> Tensor")
def _inverse_counts(idx: Tensor, counts: Tensor, wide: bool) -> Tensor:
    idx, counts = dense("idx", idx, "N"), dense("counts", counts, "V")
    inverses = idx.new_empty((1, idx.shape[0]), dtype=torch.float64 if wide else torch.float32)
    _fill_inverses(idx, counts, inverses)
    return inverses


@operator("legacy_weigh(Tensor coords, Tensor idx_query, float scale) -> Tensor")
def corner_weights(coords: Tensor, idx_query: Tensor, scale: float) -> Tensor:
    coords = coordinates("coords", coords, "N", "4")
    weights = coords.new_empty(8, coords.shape[0])
    _fill_weights(coords, dense("idx_query", idx_query, "8", "N"), scale, weights)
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
    nmap = dense("nmap", nmap, "K", "N")
    idx_batch, idx_point = dense("idx_batch", idx_batch, "P"), dense("idx_point", idx_point, "P")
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
    return scatter_rows(inputs, idx[None], counts.shape[0], inverses)


def voxelize_backward(top_grad: Tensor, idx: Tensor, counts: Tensor, n: int) -> Tensor:
    """(V, C) -> (n, C)."""
    _require_rows("top_grad", top_grad, tensor("counts", counts, "V").shape[0], "as counts has")
    if tensor("idx", idx, "N").shape[0] != integer("n", n):
        raise ValueError(f"n must be the {idx.shape[0]} points of idx, got {n}")
    return gather_rows(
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
    return gather_rows(feat, *_corners(indices, weight))


def devoxelize_backward(top_grad: Tensor, indices: Tensor, weight: Tensor, n: int) -> Tensor:
    """(N, C) -> (n, C)."""
    table, weights = _corners(indices, weight)
    return scatter_rows(top_grad, table, integer("n", n), weights)


def _buffer(name: str, value: Any, like: Tensor, *shape: int) -> Tensor:
    """`value` outside autograd, if it can take a result of this shape."""
    if not isinstance(value, Tensor) or value.dtype != like.dtype:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a {like.dtype} tensor, got {got}")
    if value.shape != shape or value.device != like.device or not value.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, of shape {shape} and on {like.device}, got shape "
            f"{tuple(value.shape)} with strides {value.stride()} on {value.device}"
        )
    return value.detach() if value.requires_grad else value


def _operands(
    in_feat: Tensor, out_feat: Tensor, kernel: Tensor, pairs: Tensor, counts: Tensor, swap: bool
) -> tuple[Tensor, Tensor, KernelMap]:
    in_feat = constant("in_feat", in_feat, "rows", "Cin")
    kernel = constant("kernel", kernel, "K", "Cin", "Cout")
    if kernel.dtype != in_feat.dtype:
        raise TypeError(f"kernel must be {in_feat.dtype} like in_feat, got {kernel.dtype}")
    if tensor("neighbor_offset", counts, "K").is_meta:
        raise ValueError("neighbor_offset must hold values, got a meta tensor")
    rows = in_feat.shape[0], tensor("out_feat", out_feat, "rows", "Cout").shape[0]
    sizes = rows[::-1] if swap else rows
    return in_feat, kernel, _checked_map(in_feat, kernel, pairs, counts, sizes, swap)


def _convolve(out: Tensor, feats: Tensor, kernel: Tensor, pairs: KernelMap, adjoint: bool) -> None:
    """Overwrites `out`, in its own type whatever autocast says."""
    operands = feats.contiguous(), kernel.contiguous(), None, None, pairs.table, pairs._plan()
    _fill_output(*operands, False, adjoint, False, _uses_tf32(feats), out)


def convolve_into(
    in_feat: Tensor,
    out_feat: Tensor,
    kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    transpose: bool,
) -> None:
    """Overwrites `out_feat` with :func:`torch_pcops.sparse_conv`."""
    feats, kernel, pairs = _operands(
        in_feat, out_feat, kernel, neighbor_map, neighbor_offset, transpose
    )
    out = _buffer("out_feat", out_feat, feats, pairs.rows_out, kernel.shape[2])
    _convolve(out, feats, kernel, pairs, False)


def convolve_onto(
    in_feat: Tensor,
    out_feat: Tensor,
    kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    transpose: bool,
) -> None:
    """Adds :func:`torch_pcops.sparse_conv` to `out_feat`."""
    feats, kernel, pairs = _operands(
        in_feat, out_feat, kernel, neighbor_map, neighbor_offset, transpose
    )
    out = _buffer("out_feat", out_feat, feats, pairs.rows_out, kernel.shape[2])
    _convolve(result := torch.empty_like(out), feats, kernel, pairs, False)
    out.add_(result)


def convolve_backward(
    in_feat: Tensor,
    grad_in_feat: Tensor,
    grad_out_feat: Tensor,
    kernel: Tensor,
    grad_kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    transpose: bool,
) -> None:
    """Overwrites `grad_in_feat` and `grad_kernel`."""
    grad = constant("grad_out_feat", grad_out_feat, "rows", "Cout").contiguous()
    feats, kernel, pairs = _operands(
        in_feat, grad, kernel, neighbor_map, neighbor_offset, transpose
    )
    _buffer("grad_out_feat", grad, feats, pairs.rows_out, kernel.shape[2])
    of_feats = _buffer("grad_in_feat", grad_in_feat, feats, *feats.shape)
    of_kernel = _buffer("grad_kernel", grad_kernel, feats, *kernel.shape)
    _convolve(of_feats, grad, kernel, pairs.transposed(), True)
    of_kernel.copy_(weight_gradient(feats, grad, pairs, kernel.dtype))
