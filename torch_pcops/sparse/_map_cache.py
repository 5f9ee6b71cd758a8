"""The native layers' cache policy: which voxels a layer outputs, and when its map is reused."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops.sparse._build_map import map_between, map_to_new_voxels
from torch_pcops.sparse._coords import as_coords
from torch_pcops.sparse._geometry import Geometry
from torch_pcops.sparse._levels import CachedMap, Level, MapCache, Stride
from torch_pcops.sparse._map import KernelMap
from torch_pcops.sparse._tensor import SparseTensor, require_sparse

_UNIT = (1, 1, 1)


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


def _downward_map(fine: Level, coarse: Level, geometry: Geometry) -> KernelMap:
    return map_between(fine.coords, None if fine is coarse else coarse.coords, geometry.window)


def _to_new_voxels(source: Level, geometry: Geometry) -> CachedMap:
    counts = () if is_compiling() else source.counts(geometry.key)
    voxels, kernel_map, later_counts = map_to_new_voxels(source.coords, geometry, counts)
    target = Level(voxels, _output_stride(source, geometry), source.path + geometry.key, source)
    if later_counts:
        target.keep_counts(geometry.key, later_counts)
    return CachedMap(source, target, kernel_map)


def _build(source: Level, geometry: Geometry, given: Tensor | None, cache: MapCache) -> CachedMap:
    target = known_level(source, geometry, given)
    if target is None:
        return _to_new_voxels(source, geometry)
    if not geometry.transposed:
        return CachedMap(source, target, _downward_map(source, target, geometry))
    down = cache.get(target.path + geometry.down_key)
    if down is not None and down.source is target and down.target is source and down.is_current():
        return CachedMap(source, target, down.kernel_map.transposed())
    return CachedMap(source, target, _downward_map(target, source, geometry).transposed())


def find_map(
    x: SparseTensor, geometry: Geometry, out_coords: Any = None
) -> tuple[KernelMap, Level]:
    """The map of a layer applied to `x`, and the layer's output voxels."""
    require_sparse("x", x)
    source, cache, given = x._level, x._maps, None
    key = source.path + geometry.key
    if out_coords is not None:
        given, key = given_coords(out_coords), key + "@"
    found = cache.get(key)
    if (
        found is None
        or found.source is not source
        or (given is not None and found.target.coords is not given)
        or not found.is_current()
    ):
        if not is_compiling() and torch.is_inference_mode_enabled():
            # A map outlives the call, and may next serve a pass that records gradients.
            with torch.inference_mode(False):
                found = _build(source, geometry, given, cache)
        else:
            found = _build(source, geometry, given, cache)
        cache[key] = found
    return found.kernel_map, found.target
