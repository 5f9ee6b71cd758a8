"""Voxelisation in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_pcops.compat.torchsparse.utils.quantize import _cells, _distinct
from torch_pcops.compat.torchsparse.utils.quantize import ravel_hash as ravel_hash


def sparse_quantize(
    coords: np.ndarray,
    voxel_size: float | Sequence[float] = 1,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
) -> Any:
    """As in 1.4, but the voxels are not shifted to start at 0."""
    return _distinct(_cells(coords, voxel_size), return_index, return_inverse)
