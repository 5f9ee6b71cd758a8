"""From points to voxels and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from torch_pcops._core.arguments import contiguous, coordinates, number, optional_contiguous, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.reduce import reduce_gathered
from torch_pcops.sparse._coords import POINT, link_voxels, voxel_table
from torch_pcops.sparse._geometry import Triple, make_geometry
from torch_pcops.sparse._levels import Level
from torch_pcops.sparse._sets import check_reduce, merge_rows
from torch_pcops.sparse._tensor import SparseTensor, on_level, positive_triple, require_sparse

_CORNERS = make_geometry(2).window

_fill_cells = raw("voxel_cells")
_fill_weights = raw("voxel_weights")


@operator("voxel_cells(Tensor points, Tensor? batch, float[] scales, int[] shape=[]) -> Tensor")
def _cells(
    points: Tensor, batch: Tensor | None, scales: Sequence[float], shape: Sequence[int] = ()
) -> Tensor:
    """Each point's voxel, or all -1. `scales` is the voxel size on each axis, then the stride."""
    points = contiguous("points", points, "P", "3")
    cells = points.new_empty(points.shape[0], 4, dtype=torch.int32)
    _fill_cells(points, optional_contiguous("batch", batch, "P"), scales, shape, cells)
    return cells


@operator(
    "trilinear_weights(Tensor points, Tensor corners, float[] scales, bool wide=False) -> Tensor"
)
def _weights(
    points: Tensor, corners: Tensor, scales: Sequence[float], wide: bool = False
) -> Tensor:
    """(8, P), of the points' type or, if `wide`, float64."""
    points = contiguous("points", points, "P", "3")
    weights = points.new_empty(8, points.shape[0], dtype=torch.float64 if wide else None)
    _fill_weights(points, contiguous("corners", corners, "8", "P"), None, scales, wide, weights)
    return weights


@operator(
    "trilinear_weights_backward(Tensor grad_weights, Tensor points, Tensor corners, float[] scales)"
    " -> Tensor"
)
def _weights_backward(
    grad_weights: Tensor, points: Tensor, corners: Tensor, scales: Sequence[float]
) -> Tensor:
    points, corners = (
        contiguous("points", points, "P", "3"),
        contiguous("corners", corners, "8", "P"),
    )
    grad_weights = contiguous("grad_weights", grad_weights, "8", "P")
    wide, grad_points = grad_weights.dtype == torch.float64, points.new_empty(points.shape)
    _fill_weights(points, corners, grad_weights, scales, wide, grad_points)
    return grad_points


@_weights.gradient
class _WeightsFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        points, corners, ctx.scales, *_ = args
        ctx.save_for_backward(points, corners)
        return _weights(*args)

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor) -> tuple[Tensor, None, None, None]:
        return _weights_backward(grad_weights, *ctx.saved_tensors, ctx.scales), None, None, None


def _scales(voxel_size: Any, stride: Sequence[float]) -> list[float]:
    return [float(x) for x in (*positive_triple("voxel_size", voxel_size), *stride)]


def _grid(bounds: Any, size: Sequence[float]) -> tuple[list[float], Triple]:
    """The low corner, and the shape in voxels of `size`."""
    bounds = bounds.tolist() if hasattr(bounds, "tolist") else bounds
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 6:
        raise ValueError(f"bounds must be (x0, y0, z0, x1, y1, z1), got {bounds}")
    corners = [number("bounds", x) for x in bounds]
    sides = [(corners[axis + 3] - corners[axis]) / size[axis] for axis in range(3)]
    if not all(0.5 < side <= 2**30 for side in sides):
        raise ValueError(f"bounds must span from 1 to 2^30 voxels on each axis, got {bounds}")
    return corners[:3], (round(sides[0]), round(sides[1]), round(sides[2]))


def _moved_back(points: Tensor, by: Sequence[float]) -> Tensor:
    """A tensor of `by` would have to be copied to the GPU, which waits for it."""
    if points.shape[1] != 3 or not points.is_floating_point():
        return points  # for the operator to refuse
    if by[0] == by[1] == by[2]:
        return points - by[0]
    return torch.stack([points[:, axis] - by[axis] for axis in range(3)], 1)


def voxelize(
    points: Tensor,
    feats: Tensor,
    voxel_size: float | Sequence[float],
    *,
    batch: Tensor | None = None,
    reduce: str = "mean",
    bounds: Sequence[float] | None = None,
) -> tuple[SparseTensor, Tensor]:
    """Pools points into the voxels ``floor(points / voxel_size)``. Synchronises.

    Args:
        points: (P, 3), the clouds in any order. A point that is not finite is left out.
        feats: (P, C). They get their gradient.
        voxel_size: one size or three.
        batch: (P,) int32 or int64, each point's cloud; by default 0.
        reduce: "mean", "sum", "max" or "first" (the voxel's point of lowest index). "first" also
            takes integer features, such as labels.
        bounds: (x0, y0, z0, x1, y1, z1). Voxels then count from the low corner, in a grid whose
            `shape` is ``round((high - low) / voxel_size)``, and points outside it are left out.

    Returns:
        The voxels, sorted by (batch, x, y, z), and the (P,) int64 row of each point's voxel, or -1.

    Example:
        >>> points = torch.tensor([[0.1, 0.0, 0.0], [-0.2, 0.0, 0.0], [0.4, 0.0, 0.0]])
        >>> x, inverse = voxelize(points, torch.tensor([[1.0], [5.0], [3.0]]), 0.5)
        >>> x.coords[:, 1].tolist(), x.feats.tolist(), inverse.tolist()
        ([-1, 0], [[5.0], [2.0]], [1, 0, 1])
    """
    check_reduce(reduce)
    points = coordinates("points", points, "P", "3")
    if tensor("feats", feats, "P", "C").shape[0] != points.shape[0]:
        raise ValueError(
            f"feats must have {points.shape[0]} rows like points, got {feats.shape[0]}"
        )
    if feats.device != points.device:
        raise ValueError(f"feats must be on {points.device} like points, got {feats.device}")
    points, scales, shape = points.detach(), _scales(voxel_size, (1, 1, 1)), None
    if bounds is not None:
        low, shape = _grid(bounds, scales)
        points = _moved_back(points, low)
    coords, first, inverse = link_voxels(
        _cells(points, batch, scales, shape or ()), POINT, False, False
    )
    level = Level(coords, (1, 1, 1), shape=shape)
    if shape is not None and batch is not None and batch.shape[0] > 0 and not is_compiling():
        clouds = int(batch.max()) + 1
        level.batch_size = clouds if clouds > level.count_clouds() else None
    return on_level(level, merge_rows(feats, first, inverse, reduce)), inverse[0].long()


def devoxelize(
    x: SparseTensor,
    points: Tensor,
    voxel_size: float | Sequence[float],
    *,
    batch: Tensor | None = None,
    mode: str = "trilinear",
    centred: bool = False,
    bounds: Sequence[float] | None = None,
) -> Tensor:
    """Reads a sparse tensor at points, which lie at ``points / (voxel_size * x.stride)``.

    Args:
        x: the voxels. Their features get their gradient.
        points: (P, 3). They get their gradient in trilinear mode.
        voxel_size: one size or three, of a voxel at stride 1.
        batch: (P,) int32 or int64, each point's cloud; by default 0.
        mode: "nearest" takes the voxel that holds the point. "trilinear" takes each voxel's
            features to lie at its integer coordinates, blends those of the eight around the point
            that exist, and divides by the sum of their weights + 1e-8.
        centred: takes the features to lie at their voxel's centre instead, where :func:`voxelize`
            pooled them. Only for trilinear mode.
        bounds: those that :func:`voxelize` was given, whose low corner is the grid's origin.

    Returns:
        (P, C), 0 for a point that finds no voxel or is not finite.

    Example:
        >>> coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])
        >>> x = SparseTensor(torch.tensor([[0.0], [8.0]]), coords)
        >>> devoxelize(x, torch.tensor([[0.5, 0.0, 0.0]]), 2.0)
        tensor([[2.]])
    """
    if mode not in ("nearest", "trilinear"):
        raise ValueError(f"mode must be 'nearest' or 'trilinear', got {mode!r}")
    if centred and mode != "trilinear":
        raise ValueError(f"centred=True needs mode='trilinear', got {mode!r}")
    require_sparse("x", x)
    feats, points, scales = (
        x._checked(x.feats),
        coordinates("points", points, "P", "3"),
        _scales(voxel_size, x.stride),
    )
    if points.device != feats.device:
        raise ValueError(f"points must be on {feats.device} like x, got {points.device}")
    if bounds is not None:
        points = _moved_back(points, _grid(bounds, scales)[0])
    if centred:
        points = _moved_back(points, [scales[axis] * scales[axis + 3] / 2 for axis in range(3)])
    cells = _cells(points.detach(), batch, scales)
    if mode == "nearest":
        return reduce_gathered(feats, voxel_table(x.coords, cells, POINT, False))
    corners = voxel_table(x.coords, cells, _CORNERS, False)
    return reduce_gathered(
        feats, corners, _weights(points, corners, scales, feats.dtype == torch.float64)
    )
