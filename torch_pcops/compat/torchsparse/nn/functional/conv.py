"""Convolution, and the maps behind it."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pcops._arguments import tensor
from torch_pcops._sparse_conv import SparseConvFunction
from torch_pcops.compat.torchsparse.nn.utils import _positive
from torch_pcops.compat.torchsparse.tensor import SparseTensor
from torch_pcops.compat.torchsparse.utils import Triple
from torch_pcops.sparse._convolve import convolve
from torch_pcops.sparse._coords import POINT, reached_voxels, voxel_table
from torch_pcops.sparse._map import KernelMap

_Sizes = tuple[int, ...]
_ONES = (1, 1, 1)


class ConvolutionFunction(SparseConvFunction):
    pass


@dataclass
class _Route:
    """An entry of `kmaps`. Indexing gives the original's [pairs, pairs per offset, sizes]."""

    fine: Tensor
    coarse: Tensor
    kernel_map: KernelMap

    def __getitem__(self, index: int) -> Any:
        table = self.kernel_map.table
        found = table >= 0
        pairs = torch.stack([table[found].long(), found.nonzero()[:, 1]], 1)
        return [pairs, found.sum(1), (len(self.fine), len(self.coarse))][index]


def checked_coords(coords: Any) -> Tensor:
    if tensor("coords", coords, "N", "4").shape[1] != 4:
        raise ValueError(f"coords must have shape (N, 4), got {tuple(coords.shape)}")
    if coords.dtype is not torch.int32:
        raise TypeError(f"coords must be int32, got {coords.dtype}")
    if coords.is_meta:
        raise ValueError("coords must hold values, on the CPU or a CUDA device, got a meta tensor")
    return coords


def _times(a: _Sizes, b: _Sizes) -> _Sizes:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


def _axes(batch_first: Tensor, factors: _Sizes) -> list[tuple[Tensor, int]]:
    """Views of x, y and z with their factors. Scalars spare a copy to the GPU."""
    if len(set(factors)) == 1:
        return [(batch_first[:, 1:], factors[0])]
    return list(zip(batch_first.unbind(1)[1:], factors, strict=True))


def _downsample(coords: Tensor, stride: _Sizes, kernel_size: _Sizes, spacing: _Sizes) -> Tensor:
    coords, coarse_spacing = checked_coords(coords).roll(1, 1), _times(stride, spacing)
    _positive("stride times tensor_stride", coarse_spacing)
    tiles = all(step in (1, size) for step, size in zip(stride, kernel_size, strict=True))
    if tiles:
        for axis, factor in _axes(coords, coarse_spacing):
            axis.floor_divide_(factor)
        cells = reached_voxels(coords, POINT, False)
    else:
        # The outputs are input + offset, so an even kernel's reach is the mirror of what it reads.
        before = _times(tuple(size // 2 for size in kernel_size), spacing)
        cells = reached_voxels(coords, (*kernel_size, *coarse_spacing, *before, *spacing), False)
    for axis, factor in _axes(cells, coarse_spacing):
        axis.mul_(factor)
    if not tiles and len(coords):
        cells = cells[(cells >= coords.amin(0)).all(1)]
    return cells.roll(-1, 1)


def spdownsample(
    coords: Tensor, stride: Triple = 2, kernel_size: Triple = 2, tensor_stride: Triple = 1
) -> Tensor:
    """The output voxels of a strided layer, sorted by (batch, x, y, z).

    If each axis's stride is 1 or its kernel size, they are the inputs rounded down. Otherwise they
    are every input + offset on the new grid that is not below the whole batch's minimum.
    """
    if ((checked_coords(coords) < -(2**30)) | (coords >= 2**30) | (coords[:, 3:] < 0)).any():
        raise ValueError("coords must be within 2^30 of the origin, with no negative batch")
    stride, kernel_size = _positive("stride", stride), _positive("kernel_size", kernel_size)
    return _downsample(coords, stride, kernel_size, _positive("tensor_stride", tensor_stride))


def _connect(fine: Tensor, coarse: Tensor, kernel_size: _Sizes, spacing: _Sizes) -> _Route:
    # The table's last column runs fastest: x for an odd volume, z for an even one.
    odd = math.prod(kernel_size) % 2 == 1
    if odd:
        kernel_size, spacing = kernel_size[::-1], spacing[::-1]

    def batch_first(coords: Tensor) -> Tensor:
        return checked_coords(coords).flip(1) if odd else checked_coords(coords).roll(1, 1)

    before = _times(tuple((size - 1) // 2 for size in kernel_size), spacing)
    queries = None if coarse is fine else batch_first(coarse)
    window = (*kernel_size, *_ONES, *before, *spacing)
    table = voxel_table(batch_first(fine), queries, window, False)
    return _Route(fine, coarse, KernelMap(table, len(fine), symmetric=odd and coarse is fine))


def _route_down(x: SparseTensor, kernel_size: _Sizes, stride: _Sizes, dilation: _Sizes) -> _Route:
    key = x.stride, kernel_size, stride, dilation
    route = x.kmaps.get(key)
    # Tensors that share a cache can hold different voxels at one stride.
    if route is None or route.fine is not x.coords:
        spacing = _positive("the input's stride", x.stride)
        coarse = x.coords
        if stride != _ONES:
            coarse = _downsample(x.coords, stride, kernel_size, spacing)
        route = x.kmaps[key] = _connect(x.coords, coarse, kernel_size, spacing)
    return route


def _route_up(
    x: SparseTensor, spacing: _Sizes, kernel_size: _Sizes, stride: _Sizes, dilation: _Sizes
) -> _Route:
    key = spacing, kernel_size, stride, dilation
    route = x.kmaps.get(key)
    if route is not None and route.coarse is x.coords:
        return route
    fine = x.cmaps.get(spacing) if route is None else route.fine
    if fine is None or _times(spacing, stride) != x.stride:
        raise ValueError(
            f"a transposed convolution of stride {stride} returns to the voxels that its input "
            f"came down from, but this input, of stride {x.stride}, has no such level in its cmaps"
        )
    fine = fine.to(checked_coords(x.coords).device)
    route = x.kmaps[key] = _connect(fine, x.coords, kernel_size, spacing)
    return route


def _pointwise(feats: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return feats @ weight if bias is None else torch.addmm(bias, feats, weight)


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Triple,
    bias: Tensor | None = None,
    stride: Triple = 1,
    dilation: Triple = 1,
    transposed: bool = False,
) -> SparseTensor:
    """Sparse convolution by `weight`: (K, Cin, Cout), or (Cin, Cout) when K is 1.

    `dilation` is ignored, as the original ignored it, with a warning.
    """
    if not isinstance(input, SparseTensor):
        raise TypeError(f"input must be a torchsparse SparseTensor, got {type(input).__name__}")
    kernel_size, stride = _positive("kernel_size", kernel_size), _positive("stride", stride)
    dilation, volume = _positive("dilation", dilation), math.prod(kernel_size)
    if volume == 1 and isinstance(weight, Tensor) and weight.dim() == 2:
        weight = weight[None]
    if tensor("weight", weight, "K", "Cin", "Cout").shape[0] != volume:
        raise ValueError(f"weight must have K = {volume} offsets, got {tuple(weight.shape)}")
    if dilation != _ONES and volume > 1:
        warnings.warn(
            "torchsparse 1.4 ignores dilation, and so does this stand-in; "
            "torch_pcops.nn.SparseConv3d applies it",
            stacklevel=2,
        )

    voxels = tensor("coords", input.coords, "N", "4").shape[0]
    if tensor("feats", input.feats, "N", "Cin").shape != (voxels, weight.shape[1]):
        raise ValueError(
            f"feats must have shape (N={voxels}, Cin={weight.shape[1]}) to match coords and "
            f"weight, got {tuple(input.feats.shape)}"
        )

    if volume == 1 and stride == _ONES:
        output = input._derived(_pointwise(input.feats, weight[0], bias))
    elif transposed and stride != _ONES:
        spacing = tuple(total // step for total, step in zip(input.stride, stride, strict=True))
        route = _route_up(input, spacing, kernel_size, stride, dilation)
        feats = convolve(input.feats, weight, route.kernel_map.transposed(), bias=bias)
        output = input._derived(feats)
        output.coords, output.stride = route.fine, spacing
    else:
        route = _route_down(input, kernel_size, stride, dilation)
        kernel_map = route.kernel_map.transposed() if transposed else route.kernel_map
        output = input._derived(convolve(input.feats, weight, kernel_map, bias=bias))
        output.coords, output.stride = route.coarse, _times(input.stride, stride)
    output.cmaps.setdefault(input.stride, input.coords)
    output.cmaps.setdefault(output.stride, output.coords)
    return output
