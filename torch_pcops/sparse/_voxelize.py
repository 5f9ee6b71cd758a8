"""From points to voxels and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, coordinates, optional_contiguous, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.rows.reduce import reduce_gathered, reduce_scattered
from torch_pcops.sparse._coords import POINT, link_voxels, voxel_table
from torch_pcops.sparse._geometry import make_geometry
from torch_pcops.sparse._tensor import SparseTensor, positive_triple, require_sparse

_CORNERS = make_geometry(2).window

_fill_cells = raw("voxel_cells")
_fill_weights = raw("voxel_weights")


@operator("voxel_cells(Tensor points, Tensor? batch, float[] scales) -> Tensor")
def _cells(points: Tensor, batch: Tensor | None, scales: Sequence[float]) -> Tensor:
    """Each point's voxel, or all -1. `scales` is the voxel size on each axis, then the stride."""
    points = contiguous("points", points, "P", "3")
    cells = points.new_empty(points.shape[0], 4, dtype=torch.int32)
    _fill_cells(points, optional_contiguous("batch", batch, "P"), scales, cells)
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


def voxelize(
    points: Tensor,
    feats: Tensor,
    voxel_size: float | Sequence[float],
    *,
    batch: Tensor | None = None,
    reduce: str = "mean",
) -> tuple[SparseTensor, Tensor]:
    """Pools points into the voxels ``floor(points / voxel_size)``. Synchronises once.

    Args:
        points: (P, 3), the clouds in any order. A point that is not finite is left out.
        feats: (P, C). They get their gradient.
        voxel_size: one size or three.
        batch: (P,) int32 or int64, each point's cloud; by default 0.
        reduce: "mean", "max" or "first" (the voxel's point of lowest index). "first" also takes
            integer features, such as labels.

    Returns:
        The voxels, sorted by (batch, x, y, z), and the (P,) int64 row of each point's voxel, or -1.

    Example:
        >>> points = torch.tensor([[0.1, 0.0, 0.0], [-0.2, 0.0, 0.0], [0.4, 0.0, 0.0]])
        >>> x, inverse = voxelize(points, torch.tensor([[1.0], [5.0], [3.0]]), 0.5)
        >>> x.coords[:, 1].tolist(), x.feats.tolist(), inverse.tolist()
        ([-1, 0], [[5.0], [2.0]], [1, 0, 1])
    """
    if reduce not in ("mean", "max", "first"):
        raise ValueError(f"reduce must be 'mean', 'max' or 'first', got {reduce!r}")
    points = coordinates("points", points, "P", "3")
    if tensor("feats", feats, "P", "C").shape[0] != points.shape[0]:
        raise ValueError(
            f"feats must have {points.shape[0]} rows like points, got {feats.shape[0]}"
        )
    if feats.device != points.device:
        raise ValueError(f"feats must be on {points.device} like points, got {feats.device}")
    cells = _cells(points.detach(), batch, _scales(voxel_size, (1, 1, 1)))
    coords, first, inverse = link_voxels(cells, POINT, False, False)
    if reduce == "first":
        labels = not (feats.is_floating_point() or feats.is_complex())
        pooled = feats[first[0]] if labels else reduce_gathered(feats, first)
    else:
        pooled = reduce_scattered(feats, inverse, coords.shape[0], reduce=reduce)
    return SparseTensor(pooled, coords), inverse[0].long()


def devoxelize(
    x: SparseTensor,
    points: Tensor,
    voxel_size: float | Sequence[float],
    *,
    batch: Tensor | None = None,
    mode: str = "trilinear",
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
    require_sparse("x", x)
    feats, points, scales = (
        x._checked(x.feats),
        coordinates("points", points, "P", "3"),
        _scales(voxel_size, x.stride),
    )
    if points.device != feats.device:
        raise ValueError(f"points must be on {feats.device} like x, got {points.device}")
    cells = _cells(points.detach(), batch, scales)
    if mode == "nearest":
        return reduce_gathered(feats, voxel_table(x.coords, cells, POINT, False))
    corners = voxel_table(x.coords, cells, _CORNERS, False)
    return reduce_gathered(
        feats, corners, _weights(points, corners, scales, feats.dtype == torch.float64)
    )
