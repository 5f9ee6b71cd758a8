"""Voxelisation in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def _from_zero(cells: np.ndarray) -> np.ndarray:
    return cells.astype(np.int64) - (cells.min(0).astype(np.int64) if len(cells) else 0)


def ravel_hash(x: np.ndarray) -> np.ndarray:
    """(N, D) integers -> (N,) uint64: each row's place in their bounding box, in C order."""
    cells = _from_zero(x)
    box = cells.max(0, initial=0) + 1
    return np.asarray(np.ravel_multi_index(tuple(cells.T), tuple(box))).astype(np.uint64)


def sparse_quantize(
    coords: np.ndarray,
    voxel_size: float | Sequence[float] = 1,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
) -> Any:
    """The voxels of (N, 3) points: int32, sorted by (x, y, z) and shifted to start at 0.

    If asked, a list that goes on with each voxel's first point, then each point's voxel.
    """
    return _distinct(_from_zero(_cells(coords, voxel_size)), return_index, return_inverse)


def _cells(coords: np.ndarray, voxel_size: float | Sequence[float]) -> np.ndarray:
    coords, size = np.asarray(coords), np.asarray(voxel_size, np.float64)
    if coords.ndim != 2 or coords.shape[1] != 3:
        raise ValueError(f"coords must have shape (N, 3), got {coords.shape}")
    if size.shape not in ((), (3,)) or not (size > 0).all():
        raise ValueError(f"voxel_size must be one or three positive numbers, got {voxel_size!r}")
    cells = np.floor(coords / np.broadcast_to(size, 3))
    if not (np.abs(cells) < 2**30).all():
        raise ValueError("coords must be finite, and within 2^30 voxels of the origin")
    return cells


def _distinct(cells: np.ndarray, return_index: bool, return_inverse: bool) -> Any:
    _, index, inverse = np.unique(ravel_hash(cells), return_index=True, return_inverse=True)
    voxels = cells[index].astype(np.int32)
    extras = [index] * bool(return_index) + [inverse] * bool(return_inverse)
    return [voxels, *extras] if extras else voxels
