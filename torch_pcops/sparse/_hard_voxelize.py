"""Hard voxelization, as lidar detectors have it: a fixed number of points in each voxel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import coordinates, integer, number, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.gather import gather_rows

_fill = raw("hard_voxels")


@operator(
    "hard_voxels(Tensor points, float[] voxel_size, float[] bounds, SymInt max_points,"
    " SymInt max_voxels) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _hard_voxels(
    points: Tensor, size: Sequence[float], bounds: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, ...]:
    """Each voxel's coordinates, members and count, and each point's voxel."""
    points = coordinates("points", points, "P", "C")
    if points.is_meta:
        raise ValueError("points must hold values, which decide the number of voxels: got meta")
    *voxels, inverse = _allocate(points, len(size), max_points, min(max_voxels, len(points)))
    total = points.new_empty(1, dtype=torch.int32)
    _fill(points, size, bounds, *voxels, inverse, total)
    count = int(total)
    return *(x[:count] for x in voxels), inverse


def _allocate(points: Tensor, axes: int, max_points: int, voxels: int) -> tuple[Tensor, ...]:
    coords = points.new_empty(voxels, axes, dtype=torch.int32)
    inverse = points.new_empty(points.shape[0], dtype=torch.int64)
    return coords, coords.new_empty(voxels, max_points), coords.new_empty(voxels), inverse


@_hard_voxels.fake
def _(points: Tensor, size: Sequence[float], _: Any, max_points: int, __: int) -> Any:
    count: Any = torch.library.get_ctx().new_dynamic_size()
    return _allocate(points, len(size), max_points, count)


def _numbers(name: str, values: Any) -> list[float]:
    if not isinstance(values, (int, float)) and hasattr(values, "tolist"):
        values = values.tolist()
    numbers = [number(name, x) for x in (values if isinstance(values, (list, tuple)) else [values])]
    if not all(-math.inf < x < math.inf for x in numbers):
        raise ValueError(f"{name} must be finite, got {values}")
    return numbers


def hard_voxelize(
    points: Tensor,
    voxel_size: float | Sequence[float],
    bounds: Sequence[float],
    max_points: int,
    max_voxels: int,
    *,
    return_inverse: bool = False,
) -> tuple[Tensor, ...]:
    """Collects the first `max_points` points of the first `max_voxels` voxels. Synchronises once.

    A point's voxel is ``floor((point - low) / voxel_size)``, in a grid of
    ``round((high - low) / voxel_size)``. Points outside the grid or not finite are left out. Voxels
    come in the order of their first point, on every device and in every run.

    Args:
        points: (P, C), the coordinates first and then any features. They get their gradient.
        voxel_size: one size, or one for each axis.
        bounds: the low corner and then the high one, as in (x0, y0, z0, x1, y1, z1), for one to
            four axes.
        max_points: the points that a voxel keeps.
        max_voxels: the most voxels. Once they are open, later points still join them.
        return_inverse: also return (P,) int64, each point's voxel whether kept in it or not, or -1.

    Returns:
        The (V, max_points, C) points of each voxel, padded with zeros; its (V, 3) int32 coordinates
        in the order of the points' columns, (x, y, z); and (V,) int32, how many points it kept.

    Example:
        >>> points = torch.tensor([[1.5, 0, 0], [0.5, 0, 0], [1.25, 0, 0], [7, 0, 0], [1.75, 0, 0]])
        >>> voxels, coords, counts = hard_voxelize(points, 1.0, (0, 0, 0, 4, 4, 4), 2, 100)
        >>> voxels[..., 0].tolist(), coords.tolist(), counts.tolist()
        ([[1.5, 1.25], [0.5, 0.0]], [[1, 0, 0], [0, 0, 0]], [2, 1])
    """
    size, corners = _numbers("voxel_size", voxel_size), _numbers("bounds", bounds)
    axes = len(corners) // 2
    if len(corners) not in (2, 4, 6, 8):
        raise ValueError(f"bounds must be two corners of one to four axes, got {bounds}")
    if len(size) not in (1, axes) or not all(x > 0 for x in size):
        raise ValueError(f"voxel_size must be one positive number or {axes}, got {voxel_size}")
    coords, members, counts, inverse = _hard_voxels(
        tensor("points", points, "P", "C").detach(),
        size * (axes // len(size)),
        corners,
        integer("max_points", max_points, 1),
        integer("max_voxels", max_voxels, 0, 2**63 - 1),
    )
    voxels = gather_rows(points, members)
    return (voxels, coords, counts, inverse) if return_inverse else (voxels, coords, counts)
