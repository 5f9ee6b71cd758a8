"""Pooling over the windows of a kernel map."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.reduce import pool_rows, reduce_scattered
from torch_pcops.sparse._geometry import Geometry
from torch_pcops.sparse._map import KernelMap
from torch_pcops.sparse._map_cache import count_outputs, find_cells, find_map, has_map
from torch_pcops.sparse._tensor import SparseTensor, require_sparse
from torch_pcops.sparse._twins import TwinMap

_MOST_ENTRIES = 2**31


def pool_windows(feats: Tensor, kernel_map: KernelMap, reduce: str) -> Tensor:
    """The "mean" or "max" of the rows that each output of the map reads."""
    differentiated = torch.is_grad_enabled() and feats.requires_grad
    reversible = differentiated and not isinstance(kernel_map, TwinMap)
    reverse = kernel_map.transposed().table if reversible else None
    return pool_rows(feats, kernel_map.table, reverse, kernel_map.rows_out, False, reduce == "max")[
        0
    ]


def _places_in_windows(coords: Tensor, geometry: Geometry) -> Tensor:
    """The offset at which each voxel is read, by a window that tiles the grid."""
    place: Any = 0
    for axis, (padding, size) in enumerate(zip(geometry.padding, geometry.stride, strict=True)):
        place = place * size + (coords[:, axis + 1] + padding) % size
    return place.short()


def _pool_cells(x: SparseTensor, geometry: Geometry, reduce: str) -> SparseTensor:
    cells, level = find_cells(x, geometry)
    feats, table = x._checked(x.feats), cells.table
    if reduce == "max" and torch.is_grad_enabled() and feats.requires_grad:
        # The first row among equal maxima gets the gradient, and must be the window's first.
        order = _places_in_windows(x.coords, geometry).argsort()
        feats, table = gather_rows(feats, order), table[:, order]
    return x._on(level, reduce_scattered(feats, table, cells.rows_in, None, reduce))


def _table_is_mostly_empty(geometry: Geometry) -> bool:
    """Whether pooling is faster without a table, which has an entry for each place of a window."""
    return geometry.tiles and geometry.volume > 64


def _refuse_large_table(x: SparseTensor, geometry: Geometry, out_coords: Any) -> None:
    most = x.coords.shape[0] * (1 if geometry.tiles else geometry.volume)
    if out_coords is None and most * geometry.volume < _MOST_ENTRIES:
        return
    rows = count_outputs(x, geometry, out_coords)
    if rows * geometry.volume >= _MOST_ENTRIES:
        raise ValueError(
            f"kernel_size {geometry.kernel_size} is too large for {rows} output voxels: "
            "pooling takes fewer than 2^31 window positions"
        )


def pool(x: SparseTensor, geometry: Geometry, out_coords: Any, reduce: str) -> SparseTensor:
    require_sparse("x", x)
    if out_coords is not None or not has_map(x, geometry):
        if out_coords is None and _table_is_mostly_empty(geometry):
            return _pool_cells(x, geometry, reduce)
        if not is_compiling():
            _refuse_large_table(x, geometry, out_coords)
    kernel_map, level = find_map(x, geometry, out_coords)
    return x._on(level, pool_windows(x._checked(x.feats), kernel_map, reduce))
