"""Convolution."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_pcops._core.arguments import integer
from torch_pcops.compat._shared.unserved import unserved
from torch_pcops.compat.torchsparse._maps import ONES, checked_coords, times
from torch_pcops.compat.torchsparse.nn.functional.conv import _pointwise, _stacked
from torch_pcops.compat.torchsparse.utils import Triple, _positive, make_ntuple
from torch_pcops.compat.torchsparse2 import _maps
from torch_pcops.compat.torchsparse2.nn.functional.conv.conv_config import _is_minkowski, _modes
from torch_pcops.compat.torchsparse2.tensor import SparseTensor
from torch_pcops.sparse._engine import convolve

build_kernel_map = unserved("torchsparse.nn.functional.build_kernel_map")
transpose_kernel_map = unserved("torchsparse.nn.functional.transpose_kernel_map")


def _window(kernel_size: Triple, stride: Triple, padding: Triple, *modes: bool) -> _maps.Window:
    before = tuple([integer("padding", x) for x in make_ntuple(padding, 3)])
    size, stride = _positive("kernel_size", kernel_size), _positive("stride", stride)
    return _maps.Window(size, stride, before, *modes)


def spdownsample(
    _coords: Tensor,
    stride: Triple = 2,
    kernel_size: Triple = 2,
    padding: Triple = 0,
    spatial_range: Sequence[int] | None = None,
    downsample_mode: str = "spconv",
) -> Tensor:
    """The sorted output voxels of a strided layer, inside the output's `spatial_range`."""
    window = _window(kernel_size, stride, padding, True, _is_minkowski(downsample_mode))
    out_range = None if spatial_range is None else tuple(spatial_range)
    return _maps.downsample(checked_coords(_coords), window, out_range)


def spupsample_generative(
    _coords: Tensor,
    stride: Triple = 2,
    kernel_size: Triple = 2,
    padding: Triple = 0,
    spatial_range: Sequence[int] | None = None,
) -> Tensor:
    """The sorted output voxels of a generative layer, whose window is centred."""
    out_range = None if spatial_range is None else tuple(spatial_range)
    return _maps.upsample(checked_coords(_coords), _window(kernel_size, stride, padding), out_range)


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Triple,
    bias: Tensor | None = None,
    stride: Triple = 1,
    padding: Triple = 0,
    dilation: Triple = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    """Sparse convolution by `weight`: (K, Cin, Cout), or (Cin, Cout) when K is 1.

    `dilation` is ignored, as the original ignores it, with a warning. Gradients do not depend on
    `training`.
    """
    if not isinstance(input, SparseTensor):
        raise TypeError(f"input must be a torchsparse 2.1 SparseTensor, got {type(input).__name__}")
    window = _window(kernel_size, stride, padding, *_modes(config))
    weight, dilation = _stacked(input, weight, window.size), _positive("dilation", dilation)
    checked_coords(input.coords)
    if dilation != ONES and window.size != ONES:
        warnings.warn(
            "torchsparse 2.1 ignores dilation, and so does this stand-in; "
            "torch_pcops.nn.SparseConv3d applies it",
            stacklevel=2,
        )
    out, levels = input._derived(input.feats), input._caches.cmaps
    if window.size == window.stride == ONES:
        out.feats = _pointwise(input.feats, weight[0], bias)
    else:
        out.feats = convolve(
            input.feats, weight, _move(out, window, dilation, transposed, generative), bias=bias
        )
    levels.setdefault(out.stride, (out.coords, out.spatial_range))
    return out


def _move(
    x: SparseTensor, window: _maps.Window, dilation: _maps.Sizes, transposed: bool, generative: bool
) -> Any:
    """Gives `x` the layer's output voxels, stride and range, and returns the map to them."""
    if not transposed:
        if generative:
            raise ValueError("generative=True needs transposed=True")
        route = _maps.route_down(x, window, dilation)
        x.coords, x.stride = route.coarse, times(x.stride, window.stride)
        x.spatial_range = window.range_after(x.spatial_range)
        return route.kernel_map
    stride = tuple(total // step for total, step in zip(x.stride, window.stride, strict=True))
    if generative:
        x.spatial_range = window.range_after(x.spatial_range)
        x.coords, kernel_map = _maps.generate(x, window, x.spatial_range)
        x._caches.cmaps[stride], x._caches.kmaps = (x.coords, x.spatial_range), {}
    else:
        route, kernel_map = _maps.route_up(x, window, dilation)
        x.coords, x.spatial_range = route.fine, route.fine_range
    x.stride = stride
    return kernel_map
