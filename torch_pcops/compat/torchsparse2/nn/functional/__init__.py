"""The functions of torchsparse 2.1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_pcops._core.arguments import tensor
from torch_pcops.compat.torchsparse.nn import functional as _older
from torch_pcops.compat.torchsparse.nn.functional import _inside
from torch_pcops.compat.torchsparse2.backend import hash_cuda, kernel_hash_cuda
from torch_pcops.compat.torchsparse2.nn.functional.conv import *  # noqa: F403
from torch_pcops.compat.torchsparse2.tensor import SparseTensor

relu, leaky_relu = _older.relu, _older.leaky_relu
sphashquery, spcount = _older.sphashquery, _older.spcount
spvoxelize, VoxelizeFunction = _older.spvoxelize, _older.VoxelizeFunction
spdevoxelize, DevoxelizeFunction = _older.spdevoxelize, _older.DevoxelizeFunction
global_avg_pool, global_max_pool = _older.global_avg_pool, _older.global_max_pool


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """(N, 4) int32 -> (N,) int64; with (K, 3) offsets, (K, N): the hashes of the moved voxels."""
    return hash_cuda(coords) if offsets is None else kernel_hash_cuda(coords, offsets)


def silu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    return input._derived(torch.nn.functional.silu(input.feats, inplace))


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """As in 1.4, but `idx_query` and the result are (N, 8). `coords` starts with x, y and z."""
    corners = tensor("idx_query", idx_query, "N", "8").T
    return _older.calc_ti_weights(coords, corners, scale).T.contiguous()


def spcrop(
    input: SparseTensor,
    coords_min: Sequence[int] | None = None,
    coords_max: Sequence[int] | None = None,
) -> SparseTensor:
    """The voxels with ``coords_min <= (x, y, z) < coords_max``, with empty caches."""
    kept = _inside(input.coords[:, 1:], coords_min, coords_max)
    return SparseTensor(input.feats[kept], input.coords[kept], input.stride)
