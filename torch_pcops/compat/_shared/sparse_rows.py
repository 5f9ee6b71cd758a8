"""What the sparse convolution drop-ins do alike with (N, 1 + D) coordinates, batch first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_pcops._core.operator import fault_count
from torch_pcops._core.torch_internals import version
from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.sparse._engine import POINT, link_voxels, lookup_rows

Stamp = tuple[int, int] | None


def stamp(coords: Tensor) -> Stamp:
    """Changes when what was built from `coords` may be stale or faulty. None if a write to them
    could not be seen.
    """
    if is_compiling() or coords.is_inference():
        return None
    return version(coords), fault_count()


def unchanged(stamps: object, fine: Tensor, coarse: Tensor) -> bool:
    """Whether a map between these still holds. Compiled code cannot tell, and builds another."""
    return not is_compiling() and stamps == (stamp(fine), stamp(coarse))


def first_rows(coords: Tensor) -> Tensor:
    """(N,) bool: whether each row is the first of its voxel."""
    rows = torch.arange(len(coords), dtype=torch.int32, device=coords.device)
    return lookup_rows(coords, coords) == rows


def merged(feats: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of each voxel's rows, and the sorted (M, 4) voxels."""
    voxels, _, reached = link_voxels(coords, POINT, False, True, (), True)
    return reduce_scattered(feats, reached, len(voxels)), voxels


def to_volume(
    feats: Tensor, coords: Tensor, box: Sequence[int], channels_first: bool, distinct: bool = False
) -> Tensor:
    """A dense volume of `box`, the batch size and the shape. A voxel is its first row."""
    if coords.dim() != 2 or coords.shape[1] != len(box) or feats.shape[:-1] != coords.shape[:1]:
        raise ValueError(
            f"a volume of {tuple(box)} needs (N, C) features on (N, {len(box)}) coordinates, got "
            f"{tuple(feats.shape)} and {tuple(coords.shape)}"
        )
    columns = coords.to(feats.device, torch.int64)
    if len(columns):
        low, high = torch.stack(columns.aminmax(dim=0)).tolist()
        if min(low) < 0 or any(last >= size for last, size in zip(high, box, strict=True)):
            raise IndexError(
                f"the voxels must lie inside the batch size and shape {tuple(box)}, but they reach "
                f"from {tuple(low)} to {tuple(high)}"
            )
    if not distinct:
        place, rows = columns[:, 0], torch.arange(len(columns), device=feats.device).int()
        for column, size in zip(columns.T[1:], box[1:], strict=True):
            place = place * size + column
        first = rows.new_empty(math.prod(box))
        first.scatter_reduce_(0, place, rows, "amin", include_self=False)
        kept = (first[place] == rows).nonzero()[:, 0]
        feats, columns = feats[kept], columns[kept]
    if not channels_first:
        return feats.new_zeros(*box, feats.shape[1]).index_put_(columns.unbind(1), feats)
    volume = feats.new_zeros(box[0], feats.shape[1], *box[1:])
    batch, *cell = columns.unbind(1)
    places: Any = batch, slice(None), *cell
    volume[places] = feats
    return volume
