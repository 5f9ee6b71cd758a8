"""Finds a layer's output voxels and its map, from the cache where it can."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops._core.operator import is_eager
from torch_pcops.sparse._coords import (
    as_coords,
    check_voxels,
    count_voxels,
    link_counted_voxels,
    link_voxels,
    voxel_table,
)
from torch_pcops.sparse._geometry import Geometry
from torch_pcops.sparse._levels import Level, Route, Routes, Stride
from torch_pcops.sparse._map import KernelMap
from torch_pcops.sparse._tensor import SparseTensor, require_sparse

_UNIT = (1, 1, 1)
# A layer that tiles the grid is mostly the first of several. Counting their voxels together spares
# all but one of them a wait for the GPU.
_LEVELS_COUNTED = 4


def _scaled(stride: float, factor: int, transposed: bool) -> float:
    scaled = stride / factor if transposed else stride * factor
    return int(scaled) if scaled == int(scaled) else scaled


def _output_stride(source: Level, geometry: Geometry) -> Stride:
    (x, y, z), (a, b, c), up = source.stride, geometry.stride, geometry.transposed
    return _scaled(x, a, up), _scaled(y, b, up), _scaled(z, c, up)


def given_coords(out_coords: Any) -> Tensor:
    if isinstance(out_coords, SparseTensor):
        return out_coords.coords
    return as_coords("out_coords", out_coords)


def known_level(source: Level, geometry: Geometry, given: Tensor | None) -> Level | None:
    """The output voxels, unless they have to be computed."""
    if given is None and geometry.generative:
        return None
    if given is None and not geometry.transposed:
        return source if geometry.stride == _UNIT else None
    stride = _output_stride(source, geometry)
    level: Level | None = source
    while level is not None:
        if level.stride == stride and (given is None or level.coords is given):
            return level
        level = level.parent
    if given is not None:
        return Level(given, stride, source.path + geometry.key + "@", source)
    raise ValueError(
        f"a transposed layer returns to the voxels of stride {stride}, but this tensor has not "
        "come down from any: pass out_coords, or set generative=True to make new voxels"
    )


def _is_symmetric(geometry: Geometry) -> bool:
    axes = zip(geometry.kernel_size, geometry.padding, geometry.dilation, strict=True)
    return all(size % 2 == 1 and padding == step * (size // 2) for size, padding, step in axes)


def _downward_map(fine: Level, coarse: Level, geometry: Geometry) -> KernelMap:
    own = fine is coarse
    table = voxel_table(fine.coords, None if own else coarse.coords, geometry.window, True)
    return KernelMap(table, fine.coords.shape[0], symmetric=own and _is_symmetric(geometry))


def _to_new_voxels(source: Level, geometry: Geometry) -> Route:
    coords, window, transposed = source.coords.contiguous(), geometry.window, geometry.transposed
    if not geometry.reaches_from_all:
        check_voxels(coords)
    counts: Sequence[int] = ()
    if is_eager(coords):
        levels = _LEVELS_COUNTED if coords.is_cuda and geometry.tiles else 1
        counts = source.counts(geometry.key) or count_voxels(coords, window, transposed, levels)
        voxels, table, reverse = link_counted_voxels(coords, window, transposed, True, counts[0])
    else:
        voxels, table, reverse = link_voxels(coords, window, transposed, True)
    target = Level(voxels, _output_stride(source, geometry), source.path + geometry.key, source)
    if len(counts) > 1:
        target.keep_counts(geometry.key, counts[1:])
    kernel_map = KernelMap(table, coords.shape[0])
    kernel_map._other.table = reverse
    return Route(source, target, kernel_map)


def _build(source: Level, geometry: Geometry, given: Tensor | None, routes: Routes) -> Route:
    target = known_level(source, geometry, given)
    if target is None:
        return _to_new_voxels(source, geometry)
    if not geometry.transposed:
        return Route(source, target, _downward_map(source, target, geometry))
    down = routes.get(target.path + geometry.down_key)
    if down is not None and down.source is target and down.target is source and down.is_current():
        return Route(source, target, down.kernel_map.transposed())
    return Route(source, target, _downward_map(target, source, geometry).transposed())


def route(x: SparseTensor, geometry: Geometry, out_coords: Any = None) -> tuple[KernelMap, Level]:
    """The map of a layer applied to `x`, and the layer's output voxels."""
    require_sparse("x", x)
    source, routes, given = x._level, x._routes, None
    key = source.path + geometry.key
    if out_coords is not None:
        given, key = given_coords(out_coords), key + "@"
    found = routes.get(key)
    if (
        found is None
        or found.source is not source
        or (given is not None and found.target.coords is not given)
        or not found.is_current()
    ):
        if not is_compiling() and torch.is_inference_mode_enabled():
            # A map outlives the call, and may next serve a pass that records gradients.
            with torch.inference_mode(False):
                found = _build(source, geometry, given, routes)
        else:
            found = _build(source, geometry, given, routes)
        routes[key] = found
    return found.kernel_map, found.target
