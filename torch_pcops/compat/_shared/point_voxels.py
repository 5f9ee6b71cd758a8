"""OpenMMLab's voxelization, hard and dynamic. Coordinates are (z, y, x)."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops._ops.rows.gather import gather_rows
from torch_pcops._ops.rows.reduce import unpool_rows
from torch_pcops._ops.rows.segments import segment_extremes, segment_reduce
from torch_pcops.compat._shared.detection import attach, attached, buffer, given, store
from torch_pcops.sparse import _engine, hard_voxelize


def _floats(name: str, values: Any, count: int) -> tuple[float, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or len(values) != count:
        raise ValueError(f"{name} must be {count} numbers, got {values}")
    return tuple(values)


def fill_voxels(
    points: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_size: Sequence[float] | Tensor,
    coors_range: Sequence[float] | Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> int:
    """Fills the first rows of the buffers, and returns their number. It is always deterministic."""
    points, axes = given("points", points, "N", "C"), integer("NDim", NDim, 1, 4)
    grid = _floats("voxel_size", voxel_size, axes), _floats("coors_range", coors_range, 2 * axes)
    found, coords, counts = hard_voxelize(points, *grid, max_points, max_voxels)
    for name, value, result in (
        ("voxels", voxels, found),
        ("coors", coors, coords.flip(1)),
        ("num_points_per_voxel", num_points_per_voxel, counts),
    ):
        buffer(name, value, result.dtype, max_voxels, *result.shape[1:])[: len(found)] = result
    return len(found)


@functools.lru_cache(16)
def _grid(size: tuple[float, ...], bounds: tuple[float, ...], device: torch.device) -> Tensor:
    """Rows of the low corner, the voxel's size and the number of cells, in float32."""
    with torch.inference_mode(False):
        low, high, step = torch.tensor([*bounds, *size], dtype=torch.float32).view(3, -1)
        if not (step > 0).all():
            raise ValueError(f"voxel_size must be positive, got {size}")
        return torch.stack([low, step, ((high - low) / step + 0.5).floor()]).to(device)


def fill_cells(
    points: Tensor,
    coors: Tensor,
    voxel_size: Sequence[float] | Tensor,
    coors_range: Sequence[float] | Tensor,
    NDim: int = 3,
) -> None:
    """Each point's cell, or -1 in every column if it is outside the range."""
    points, axes = given("points", points, "N", "C"), integer("NDim", NDim, 1, 4)
    integer("the number of columns of points", points.shape[1], axes)
    grid = _floats("voxel_size", voxel_size, axes), _floats("coors_range", coors_range, 2 * axes)
    low, size, count = _grid(*grid, points.device)
    cells = ((points[:, :axes] - low) / size).floor_()
    inside = ((cells >= 0) & (cells < count)).all(1, keepdim=True)
    store("coors", coors, cells.where(inside, -1).flip(1), torch.int32)


def _reduction(reduce_type: str) -> str:
    if reduce_type not in ("max", "mean", "sum"):
        raise ValueError(f"reduce_type must be 'max', 'mean' or 'sum', got {reduce_type!r}")
    return reduce_type


def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    """The voxels' features and sorted coordinates, each point's voxel or -1, and the counts.

    A point with a negative coordinate is left out.
    """
    feats, reduce = given("feats", feats, "N", "C"), _reduction(reduce_type)
    axes = integer("the columns of coors", tensor("coors", coors, "N", "3").shape[1], 1, 4)
    buffer(
        "coors", coors, torch.int64 if coors.dtype == torch.int64 else torch.int32, len(feats), axes
    )
    # The engine's voxels have four columns, and it leaves out one whose first is negative.
    cells = torch.nn.functional.pad(coors.int(), (4 - axes, 0))
    cells = cells.where(cells.amin(1, keepdim=True) >= 0, -1)
    coords, _, (voxel,) = _engine.link_voxels(cells, _engine.POINT, False, False)
    if reduce == "max":
        pooled, winners = segment_extremes(feats, voxel, None, len(coords), "max")
    else:
        pooled, winners = segment_reduce(feats, voxel, size=len(coords), reduce=reduce), None
    counts = voxel.new_zeros(len(coords) + 1)
    counts.index_add_(0, voxel + 1, voxel.new_ones(()).expand(len(voxel)))
    attach(voxel, winners)
    return [pooled, coords[:, 4 - axes :].to(coors.dtype).contiguous(), voxel, counts[1:]]


def dynamic_point_to_voxel_backward(
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    """Overwrites `grad_feats`. The gradient of a tied maximum goes to the first point."""
    grad, feats = (
        given("grad_reduced_feats", grad_reduced_feats, "M", "C"),
        given("feats", feats, "N", "C"),
    )
    buffer("reduced_feats", reduced_feats, grad.dtype, *grad.shape)
    voxel = buffer("coors_idx", coors_idx, torch.int32, len(feats))
    record = buffer("reduce_count", reduce_count, torch.int32, len(grad))
    if _reduction(reduce_type) == "max" and (record := attached(voxel)) is None:
        record = segment_extremes(feats, voxel, None, len(grad), "max")[1]
    if reduce_type == "sum":
        result = gather_rows(grad, voxel)
    else:
        result = unpool_rows(grad, voxel[None], None, record, len(feats), False)
    store("grad_feats", grad_feats, result, grad.dtype)
