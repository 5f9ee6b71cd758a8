"""Convolution."""

import math
import warnings

import torch
from torch import Tensor

from torch_pcops._core.arguments import tensor
from torch_pcops.compat.torchsparse._maps import (
    ONES,
    Sizes,
    checked_coords,
    downsample,
    route_down,
    route_up,
    times,
)
from torch_pcops.compat.torchsparse.tensor import SparseTensor, _OnVoxels
from torch_pcops.compat.torchsparse.utils import Triple, _positive
from torch_pcops.sparse._engine import SparseConvFunction, convolve

_applies_dilation = False


class ConvolutionFunction(SparseConvFunction):
    pass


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
    return downsample(coords, stride, kernel_size, _positive("tensor_stride", tensor_stride))


def _pointwise(feats: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return feats @ weight if bias is None else torch.addmm(bias, feats, weight)


def _stacked(input: _OnVoxels, weight: Tensor, kernel_size: Sizes) -> Tensor:
    """`weight` as (K, Cin, Cout), if it suits the kernel and the input."""
    volume = math.prod(kernel_size)
    if volume == 1 and isinstance(weight, Tensor) and weight.dim() == 2:
        weight = weight[None]
    if tensor("weight", weight, "K", "Cin", "Cout").shape[0] != volume:
        raise ValueError(f"weight must have K = {volume} offsets, got {tuple(weight.shape)}")
    voxels = tensor("coords", input.coords, "N", "4").shape[0]
    if tensor("feats", input.feats, "N", "Cin").shape != (voxels, weight.shape[1]):
        raise ValueError(
            f"feats must have shape (N={voxels}, Cin={weight.shape[1]}) to match coords and "
            f"weight, got {tuple(input.feats.shape)}"
        )
    return weight


def apply_dilation(applied: bool = True) -> None:
    """Makes layers apply their dilation, as the commits after the tag 1.4.0 do."""
    global _applies_dilation
    _applies_dilation = bool(applied)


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

    `dilation` is ignored, as the original ignored it, with a warning: see :func:`apply_dilation`.
    """
    if not isinstance(input, SparseTensor):
        raise TypeError(f"input must be a torchsparse SparseTensor, got {type(input).__name__}")
    kernel_size, stride = _positive("kernel_size", kernel_size), _positive("stride", stride)
    dilation, volume = _positive("dilation", dilation), math.prod(kernel_size)
    weight = _stacked(input, weight, kernel_size)
    if dilation != ONES and volume > 1 and not _applies_dilation:
        warnings.warn(
            "torchsparse 1.4 ignores dilation, and so does this stand-in. Its commits after July "
            "2021 apply it: for those, call torchsparse.nn.functional.apply_dilation()",
            stacklevel=2,
        )
        dilation = ONES

    if volume == 1 and stride == ONES:
        output = input._derived(_pointwise(input.feats, weight[0], bias))
    elif transposed and stride != ONES:
        spacing = tuple(total // step for total, step in zip(input.stride, stride, strict=True))
        route = route_up(input, spacing, kernel_size, stride, dilation)
        feats = convolve(input.feats, weight, route.way_back(), bias=bias)
        output = input._derived(feats)
        output.coords, output.stride = route.fine, spacing
    else:
        route = route_down(input, kernel_size, stride, dilation)
        kernel_map = route.way_back() if transposed else route.kernel_map
        output = input._derived(convolve(input.feats, weight, kernel_map, bias=bias))
        output.coords, output.stride = route.coarse, times(input.stride, stride)
    output.cmaps.setdefault(input.stride, input.coords)
    output.cmaps.setdefault(output.stride, output.coords)
    return output
