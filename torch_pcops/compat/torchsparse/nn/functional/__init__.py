"""The functions of torchsparse 1.4."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import constant, coordinates, number, tensor
from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.compat._shared import voxels
from torch_pcops.compat.torchsparse._maps import checked_coords
from torch_pcops.compat.torchsparse.nn.functional.conv import apply_dilation as apply_dilation
from torch_pcops.compat.torchsparse.nn.functional.conv import conv3d as conv3d
from torch_pcops.compat.torchsparse.nn.functional.conv import spdownsample as spdownsample
from torch_pcops.compat.torchsparse.nn.utils import fapply
from torch_pcops.compat.torchsparse.tensor import SparseTensor


def _indices(name: str, value: Any, *dims: str) -> Tensor:
    if tensor(name, value, *dims).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {value.dtype}")
    return value


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    return fapply(input, torch.nn.functional.relu, inplace)


def leaky_relu(
    input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True
) -> SparseTensor:
    return fapply(input, torch.nn.functional.leaky_relu, negative_slope, inplace)


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """(N, 4) int32 -> (N,) int64; with (K, 3) offsets, (K, N): the hashes of the moved voxels."""
    if offsets is None:
        return voxels.hash_voxels(coords)
    return voxels.hash_neighbors(coords, offsets)


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """Each query's first position among the (N,) references, or -1; int64, of any shape."""
    if not isinstance(queries, Tensor):
        raise TypeError(f"queries must be a tensor, got {type(queries).__name__}")
    return voxels.find(queries.reshape(-1), references, None).view(queries.shape)


def spcount(coords: Tensor, num: int) -> Tensor:
    """(N,) indices -> (num,) int32: a histogram that skips negative ones."""
    return voxels.count(_indices("coords", coords, "N"), num)


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """(N, C), (N,) voxel indices, (V,) -> (V, C): the mean of each voxel. -1 is skipped."""
    return voxels.voxelize(feats, _indices("coords", coords, "N"), counts)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """(V, C), (N, 8) voxel indices, (N, 8) -> (N, C). `weights` gets no gradient."""
    return voxels.devoxelize(feats, _indices("coords", coords, "N", "8"), weights)


class VoxelizeFunction(Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(coords, counts)
        return spvoxelize(feats, coords, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        coords, counts = ctx.saved_tensors
        return voxels.voxelize_backward(grad, coords, counts, len(coords)), None, None


class DevoxelizeFunction(Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
        out = spdevoxelize(feats, coords, weights)
        ctx.save_for_backward(coords, weights)
        ctx.voxels = len(feats)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        coords, weights = ctx.saved_tensors
        return voxels.devoxelize_backward(grad, coords, weights, ctx.voxels), None, None


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """(8, N) trilinear weights of (N, 3 or 4) points in cells of size `scale`, z fastest.

    Corners whose (8, N) `idx_query` is -1 get 0, and the rest are scaled to sum to 1.
    """
    coords, scale = constant("coords", coords, "N", "4"), number("scale", scale)
    if not coords.is_floating_point() and not coords.is_complex():
        coords = coords.float()
    if 0 < scale < math.inf and math.frexp(scale)[0] != 0.5:
        # The caller found each point's cell with PyTorch's division, whose rounding depends on the
        # device. Any other could put a point that lies on a face into the next cell.
        coords, scale = coordinates("coords", coords, "N", "4") / scale, 1.0
    return voxels.corner_weights(coords, idx_query, scale)


def spcrop(
    input: SparseTensor,
    coords_min: Sequence[int] | None = None,
    coords_max: Sequence[int] | None = None,
) -> SparseTensor:
    """The voxels with ``coords_min <= (x, y, z) < coords_max``, with empty caches."""
    kept = _inside(input.coords[:, :3], coords_min, coords_max)
    return SparseTensor(input.feats[kept], input.coords[kept], input.stride)


def _inside(
    xyz: Tensor, coords_min: Sequence[int] | None, coords_max: Sequence[int] | None
) -> Tensor:
    inside = torch.ones_like(xyz, dtype=torch.bool)
    if coords_min is not None:
        inside &= xyz >= xyz.new_tensor(coords_min)
    if coords_max is not None:
        inside &= xyz < xyz.new_tensor(coords_max)
    return inside.all(1)


def _clouds(input: SparseTensor) -> tuple[Tensor, int]:
    """Each voxel's cloud, and the number of clouds."""
    batch = checked_coords(input.coords)[:, input.batch_column]
    return batch, int(batch.max()) + 1 if len(batch) else 0


def global_avg_pool(inputs: SparseTensor) -> Tensor:
    """(B, C): the mean over each cloud."""
    batch, count = _clouds(inputs)
    return reduce_scattered(inputs.feats, batch[None], count, reduce="mean")


def global_max_pool(inputs: SparseTensor) -> Tensor:
    """(B, C): the maximum over each cloud."""
    batch, count = _clouds(inputs)
    return reduce_scattered(inputs.feats, batch[None], count, reduce="max")
