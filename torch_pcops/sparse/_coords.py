"""Operators on voxel coordinates: (N, 4) int32, the batch index first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pcops._arguments import dense
from torch_pcops._operator import operator, raw

# Which arrays must hold distinct voxels within the limits. Elsewhere any four words are a voxel.
UNCHECKED, CHECK_COORDS, CHECK_BOTH = range(3)
# The window in which a voxel meets only itself.
POINT = (1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1)

_fill_table = raw("voxel_table")
_fill_candidates = raw("voxel_reach")
_fill_sorted = raw("voxel_sort")


def as_coords(name: str, value: Any) -> Tensor:
    """`value` as int32 coordinates."""
    coords = dense(name, value, "N", "4")
    if coords.shape[1] != 4:
        raise ValueError(
            f"{name} must have shape (N, 4) for (batch, x, y, z), got {tuple(coords.shape)}"
        )
    if coords.dtype == torch.int32:
        return coords
    if coords.dtype != torch.int64:
        raise TypeError(f"{name} must be int32 or int64, got {coords.dtype}")
    # Clamping keeps a value that is beyond the limits there, where a cast would wrap it around.
    return coords.clamp(-(2**31), 2**31 - 1).int()


@operator("voxel_table(Tensor coords, Tensor? queries, int[] window, int checks) -> Tensor")
def voxel_table(
    coords: Tensor, queries: Tensor | None, window: Sequence[int], checks: int
) -> Tensor:
    """(K, Q): the row of `coords` that each query, by default each row itself, reads, or -1."""
    coords = dense("coords", coords, "N", "4")
    queries = coords if queries is None else dense("queries", queries, "Q", "4")
    table = coords.new_empty(window[0] * window[1] * window[2], queries.shape[0])
    _fill_table(coords, queries, window, checks, table)
    return table


def _fanout(window: Sequence[int], transposed: bool) -> int:
    """The most voxels that one voxel reaches."""
    fanout = 1
    for size, stride, dilation in zip(window[:3], window[3:6], window[9:], strict=True):
        fanout *= size if transposed else -(-size * math.gcd(stride, dilation) // max(stride, 1))
    return fanout


@operator("reached_voxels(Tensor coords, int[] window, bool transposed) -> Tensor")
def reached_voxels(coords: Tensor, window: Sequence[int], transposed: bool) -> Tensor:
    """The sorted voxels that read a row of `coords` or, if `transposed`, that a row reads."""
    coords = dense("coords", coords, "N", "4")
    most = coords.shape[0] * _fanout(window, transposed)
    candidates = coords.new_empty(most, 4)
    found, summary = coords.new_empty(most), coords.new_empty(9)
    _fill_candidates(coords, window, transposed, candidates, found, summary)
    count_and_bounds = summary.tolist()
    voxels = coords.new_empty(count_and_bounds[0], 4)
    _fill_sorted(candidates, found, count_and_bounds, voxels)
    return voxels


@reached_voxels.fake
def _(coords: Tensor, window: Sequence[int], transposed: bool) -> Tensor:
    return coords.new_empty(torch.library.get_ctx().new_dynamic_size(), 4)


def check_voxels(coords: Tensor) -> None:
    """Reports duplicates and coordinates beyond the limits."""
    voxel_table(coords, coords[:0], POINT, CHECK_COORDS)
