"""The native layers' cache policy: which voxels a layer outputs, and when its map is reused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops.sparse._build_map import map_between, map_to_cells, map_to_new_voxels
from torch_pcops.sparse._coords import as_coords, check_inside, count_voxels, link_counted_voxels
from torch_pcops.sparse._geometry import Geometry, Triple, make_geometry
from torch_pcops.sparse._levels import CachedMap, Level, MapCache, Stride
from torch_pcops.sparse._map import KernelMap, map_with_reverse
from torch_pcops.sparse._tensor import SparseTensor, require_sparse

_UNIT = (1, 1, 1)


def _scaled(stride: float, factor: int, transposed: bool) -> float:
    scaled = stride / factor if transposed else stride * factor
    return int(scaled) if scaled == int(scaled) else scaled


def _output_stride(source: Level, geometry: Geometry) -> Stride:
    (x, y, z), (a, b, c), up = source.stride, geometry.stride, geometry.transposed
    return _scaled(x, a, up), _scaled(y, b, up), _scaled(z, c, up)


def _output_shape(source: Level, geometry: Geometry) -> Triple | None:
    if source.shape is None:
        return None
    shape = geometry.output_shape(source.shape)
    if 0 in shape:
        raise ValueError(
            f"x's shape {source.shape} is too small for kernel_size {geometry.kernel_size}, "
            f"padding {geometry.padding} and dilation {geometry.dilation}"
        )
    return shape


def given_level(source: Level, geometry: Geometry, out_coords: Any) -> Level | None:
    """`out_coords` as a level, which only carries them to `known_level`."""
    if out_coords is None:
        return None
    stride = _output_stride(source, geometry)
    if not isinstance(out_coords, SparseTensor):
        return Level(as_coords("out_coords", out_coords), stride)
    if out_coords.stride != stride:
        raise ValueError(
            f"out_coords must have the output's stride {stride}, got {out_coords.stride}: "
            "pass its .coords if they are in those units"
        )
    return out_coords._level


def _onto_given(source: Level, geometry: Geometry, given: Level, former: Level | None) -> Level:
    """`former` is the ancestor of the same stride, if there is one."""
    coords, step = given.coords, geometry.key + "@"
    if former is not None:
        level = former.successor(coords, step)
    else:
        level = source.child(coords, given.stride, step, _output_shape(source, geometry))
    if given.live is not None:
        level.live = given.live
    if given.shape is not None:
        level.shape = given.shape
    elif level.shape is not None:
        check_inside(coords, level.shape)
    return level


def known_level(source: Level, geometry: Geometry, given: Level | None) -> Level | None:
    """The output voxels, unless they have to be computed."""
    if given is None and geometry.generative:
        return None
    if given is None and not geometry.transposed:
        return source if geometry.stride == _UNIT else None
    stride = _output_stride(source, geometry)
    alike = [level for level in source.lineage() if level.stride == stride]
    for level in alike:
        if given is None or level.coords is given.coords:
            return level
    if given is not None:
        return _onto_given(source, geometry, given, alike[0] if alike else None)
    raise ValueError(
        f"a transposed layer returns to the voxels of stride {stride}, but this tensor has not "
        "come down from any: pass out_coords, or set generative=True to make new voxels"
    )


def _downward_map(fine: Level, coarse: Level, geometry: Geometry) -> KernelMap:
    lives = None if fine.live is None and coarse.live is None else (fine.live, coarse.live)
    outputs = None if fine is coarse else coarse.coords
    return map_between(fine.coords, outputs, geometry.window, lives=lives)


def _to_new_voxels(source: Level, geometry: Geometry) -> CachedMap:
    counts = () if is_compiling() else source.counts(geometry.key)
    shape = _output_shape(source, geometry)
    voxels, kernel_map, later_counts = map_to_new_voxels(
        source.coords, geometry, counts, shape=shape
    )
    target = source.child(voxels, _output_stride(source, geometry), geometry.key, shape)
    if later_counts:
        target.keep_counts(geometry.key, later_counts)
    return CachedMap(source, target, kernel_map)


def _build(source: Level, geometry: Geometry, given: Level | None, cache: MapCache) -> CachedMap:
    target = known_level(source, geometry, given)
    if target is None:
        return _to_new_voxels(source, geometry)
    if not geometry.transposed:
        return CachedMap(source, target, _downward_map(source, target, geometry))
    down = cache.get(target.path + geometry.down_key)
    if down is not None and down.source is target and down.target is source and down.is_current():
        return CachedMap(source, target, down.kernel_map.transposed())
    return CachedMap(source, target, _downward_map(target, source, geometry).transposed())


def _cached(x: SparseTensor, step: str, given: Level | None = None) -> CachedMap | None:
    found = x._maps.get(x._level.path + step)
    if found is None or found.source is not x._level:
        return None
    same_target = given is None or found.target.coords is given.coords
    return found if same_target and found.is_current() else None


def _store(x: SparseTensor, step: str, build: Callable[..., CachedMap], *args: Any) -> CachedMap:
    if not is_compiling() and torch.is_inference_mode_enabled():
        # A map outlives the call, and may next serve a pass that records gradients.
        with torch.inference_mode(False):
            found = build(x._level, *args)
    else:
        found = build(x._level, *args)
    if type(found.kernel_map.table) is type(x.coords):  # or a tracer's fake would stay behind
        x._maps[x._level.path + step] = found
    return found


def has_map(x: SparseTensor, geometry: Geometry) -> bool:
    return _cached(x, geometry.key) is not None


def find_map(
    x: SparseTensor, geometry: Geometry, out_coords: Any = None
) -> tuple[KernelMap, Level]:
    """The map of a layer applied to `x`, and the layer's output voxels."""
    require_sparse("x", x)
    given, step = None, geometry.key
    if out_coords is not None:
        given, step = given_level(x._level, geometry, out_coords), step + "@"
    found = _cached(x, step, given)
    if found is None:
        found = _store(x, step, _build, geometry, given, x._maps)
        found.geometry = geometry if given is None else None
    return found.kernel_map, found.target


def add_padded_level(x: SparseTensor, geometry: Geometry, capacity: int, live: Tensor) -> Level:
    """Caches the map of a layer that makes new voxels from padded ones, without synchronising.

    `live` gets their number, which may exceed `capacity`. Nothing made from them is then valid.
    """
    source, shape = x._level, _output_shape(x._level, geometry)
    if not geometry.uses_every_input:
        _downward_map(source, source, make_geometry(1))  # finds duplicates among the unused
    layer = source.coords, geometry.window, geometry.transposed, True
    lives = source.live, live
    voxels, table, reverse = link_counted_voxels(*layer, capacity, shape or (), False, lives)
    target = source.child(voxels, _output_stride(source, geometry), geometry.key, shape)
    target.live = live
    x._maps[source.path + geometry.key] = CachedMap(
        source, target, map_with_reverse(table, reverse)
    )
    return target


def _to_cells(source: Level, geometry: Geometry, step: str) -> CachedMap:
    shape = _output_shape(source, geometry)
    voxels, cells = map_to_cells(source.coords, geometry, shape)
    return CachedMap(
        source, source.child(voxels, _output_stride(source, geometry), step, shape), cells
    )


def find_cells(x: SparseTensor, geometry: Geometry) -> tuple[KernelMap, Level]:
    """As `find_map`, with the map of :func:`map_to_cells`."""
    step = geometry.key + "cells"
    found = _cached(x, step)
    if found is None:
        found = _store(x, step, _to_cells, geometry, step)
    return found.kernel_map, found.target


def count_outputs(x: SparseTensor, geometry: Geometry, out_coords: Any) -> int:
    """How many voxels a layer gives, without building its map."""
    level = known_level(x._level, geometry, given_level(x._level, geometry, out_coords))
    if level is not None:
        return level.coords.shape[0]
    shape = _output_shape(x._level, geometry) or ()
    return count_voxels(x.coords, geometry.window, geometry.transposed, 1, shape)[0]
