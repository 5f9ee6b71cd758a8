"""Layers that flatten the axis `dim` into a bird's-eye view."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.compat.torchsparse.nn.functional import _clouds
from torch_pcops.compat.torchsparse.tensor import SparseTensor
from torch_pcops.compat.torchsparse.utils import Triple, make_ntuple
from torch_pcops.sparse._engine import KernelMap, convolve


def _require_inside(what: str, cells: Tensor, sizes: Sequence[int]) -> None:
    if ((cells < 0) | (cells >= cells.new_tensor(sizes))).any():
        raise IndexError(f"a voxel of the input lies outside {what}, {tuple(sizes)}")


def _flattened(
    feats: Tensor, coords: Tensor, stride: Triple, dim: int, reduce: str
) -> SparseTensor:
    """Merges the voxels that differ only along `dim`. They come out sorted by (x, y, z, batch)."""
    coords = coords.clone()
    coords[:, dim] = 0
    columns, inverse = coords.unique(dim=0, return_inverse=True)
    merged = reduce_scattered(feats, inverse[None], len(columns), reduce=reduce)
    return SparseTensor(merged, columns, stride)


class _PerLevel(nn.Module):
    """Holds one (Cin, Cout) matrix for each level along `dim`."""

    dim: int

    def _make_parameters(
        self, levels: int, in_channels: int, out_channels: int, bias: bool
    ) -> None:
        self.n_kernels, self.in_channels, self.out_channels = levels, in_channels, out_channels
        self.kernel = nn.Parameter(torch.empty(levels, in_channels, out_channels))
        self.bias: Any = nn.Parameter(torch.zeros(1, out_channels)) if bias else 0
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels)
        nn.init.uniform_(self.kernel, -bound, bound)

    def _transform(self, x: SparseTensor) -> Tensor:
        level = x.coords[:, self.dim] // x.stride[self.dim]
        _require_inside("the kernel's levels", level, [self.n_kernels])
        rows = torch.arange(len(level), dtype=torch.int32, device=level.device)
        levels = torch.arange(self.n_kernels, device=level.device)
        table = torch.where(level == levels[:, None], rows, -1)
        return convolve(x.feats, self.kernel, KernelMap(table, len(rows))) + self.bias


class _OnGrid(nn.Module):
    """Holds a dense grid of `shape` cells whose corner is at `offset`."""

    offset: Tensor
    shape: Tensor

    def _make_grid(self, shape: Triple, offset: Sequence[int], dim: int) -> None:
        self.register_buffer("offset", torch.tensor([[*offset, 0]], dtype=torch.int32))
        self.register_buffer("shape", torch.tensor(make_ntuple(shape, 3), dtype=torch.int32))
        self.dim, self.bev_dims = dim, [axis for axis in range(3) if axis != dim]
        self.bev_shape = self.shape[self.bev_dims]

    def _image(self, x: SparseTensor, feats: Tensor, steps: Sequence[int], depth: int) -> Tensor:
        """(B, depth * C, H, W) sums. Levels beyond `depth` count as the nearest one."""
        batch, clouds = _clouds(x)
        cells = (x.coords - self.offset)[:, :3].long() // x.coords.new_tensor(steps)
        height, width = self.bev_shape.tolist()
        _require_inside("the view's shape", cells[:, self.bev_dims], [height, width])
        row, column = cells[:, self.bev_dims].T
        pixel = (batch.long() * height + row) * width + column
        place = pixel * depth + cells[:, self.dim].clamp(0, depth - 1)
        image = reduce_scattered(feats, place[None], clouds * height * width * depth)
        image = image.view(clouds, height, width, depth * feats.shape[1])
        return image.permute(0, 3, 1, 2).contiguous()


class ToBEVReduction(nn.Module):
    """The mean of each column of voxels."""

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: SparseTensor) -> SparseTensor:
        return _flattened(input.feats, input.coords, input.stride, self.dim, "mean")


class ToBEVConvolution(_PerLevel):
    """Sums each column, `stride` voxels wide, with one matrix for each level."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n_kernels: int,
        stride: int = 1,
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.stride, self.dim = stride, dim
        self._make_parameters(n_kernels, in_channels, out_channels, bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        stride = [step * self.stride for step in input.stride]
        cell = input.coords.new_tensor([*stride, 1])
        return _flattened(
            self._transform(input), input.coords // cell * cell, stride, self.dim, "sum"
        )


class ToDenseBEVConvolution(_PerLevel, _OnGrid):
    """As :class:`ToBEVConvolution`, into a dense (B, Cout, H, W) image."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shape: Triple,
        offset: Sequence[int] = (0, 0, 0),
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self._make_grid(shape, offset, dim)
        self._make_parameters(int(self.shape[dim]), in_channels, out_channels, bias)

    def forward(self, input: SparseTensor) -> Tensor:
        # The original scales every axis by the stride of `dim`.
        return self._image(input, self._transform(input), [input.stride[self.dim]] * 3, 1)


class ToBEVHeightCompression(_OnGrid):
    """A dense (B, levels * C, H, W) image, with the levels stacked as channels."""

    def __init__(
        self, channels: int, shape: Triple, offset: Sequence[int] = (0, 0, 0), dim: int = 1
    ) -> None:
        super().__init__()
        self.channels = channels
        self._make_grid(shape, offset, dim)

    def forward(self, input: SparseTensor) -> Tensor:
        return self._image(input, input.feats, input.stride, int(self.shape[self.dim]))
