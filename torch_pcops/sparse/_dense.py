"""Between rows of features and dense volumes."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops._core.faults import raise_faults
from torch_pcops.sparse._coords import check_voxels
from torch_pcops.sparse._geometry import Triple, triple


def _origin(origin: Any) -> Triple:
    return triple("origin", origin, -(2**30), 2**30 - 1)


def _extent(coords: Tensor, origin: Triple, crops: bool) -> list[int]:
    """The batch size and shape that reach from `origin` to the last voxel."""
    if coords.shape[0] == 0:
        return [0, 0, 0, 0]
    low, high = torch.stack(coords.aminmax(dim=0)).tolist()
    raise_faults(coords.device)
    if not crops and any(x < first for x, first in zip(low[1:], origin, strict=True)):
        raise ValueError(
            f"origin must be at most {tuple(low[1:])} to hold every voxel, got {origin}"
        )
    return [last - first + 1 for last, first in zip(high, (0, *origin), strict=True)]


def to_volume(feats: Tensor, coords: Tensor, shape: Any, origin: Any, batch_size: Any) -> Tensor:
    origin = _origin(origin)
    check_voxels(coords)
    if shape is None or batch_size is None:
        extent = _extent(coords, origin, shape is not None)
        shape = extent[1:] if shape is None else shape
        batch_size = extent[0] if batch_size is None else batch_size
    box = integer("batch_size", batch_size), *triple("shape", shape, 0, 2**31)
    cells, channels = box[1] * box[2] * box[3], feats.shape[1]
    size = box[0] * channels * cells
    if type(size) is int and max(size, box[0] * cells, cells) >= 2**56:
        raise ValueError(f"the volume must have fewer than 2^56 elements, got a box of {box}")
    batch = coords[:, 0].long()
    place, inside = batch * channels, (batch >= 0) & (batch < box[0])
    for axis in (1, 2, 3):
        x = coords[:, axis].long() - origin[axis - 1]
        place, inside = place * box[axis] + x, inside & (x >= 0) & (x < box[axis])
    # One spare element takes the voxels outside the box.
    places = place[:, None] + torch.arange(channels, device=coords.device) * cells
    volume = feats.new_zeros(size + 1).index_put_((places.where(inside[:, None], size),), feats)
    return volume[:size].view(box[0], channels, *box[1:])


def from_volume(volume: Any, mask: Any, origin: Any) -> tuple[Tensor, Tensor]:
    """The features and coordinates of the cells in `mask`."""
    cells = tensor("volume", volume, "B", "C", "X", "Y", "Z").movedim(1, -1)
    if mask is None:
        mask = (cells != 0).any(-1)
    if tensor("mask", mask, "B", "X", "Y", "Z").shape != cells.shape[:-1]:
        raise ValueError(f"mask must have shape {tuple(cells.shape[:-1])}, got {tuple(mask.shape)}")
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be bool, got {mask.dtype}")
    if mask.device != volume.device:
        raise ValueError(f"mask must be on {volume.device} like volume, got {mask.device}")
    places = mask.nonzero()
    return cells[places.unbind(1)], places + places.new_tensor((0, *_origin(origin)))
