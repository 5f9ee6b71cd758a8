"""Between rows of features and dense volumes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from torch_pcops._core.arguments import contiguous, integer, tensor
from torch_pcops._core.faults import raise_faults
from torch_pcops._core.operator import operator, raw
from torch_pcops.sparse._coords import POINT, check_voxels, padded_table
from torch_pcops.sparse._geometry import Triple, triple
from torch_pcops.sparse._levels import Level

_copy = raw("voxel_volume")


def _origin(origin: Any) -> Triple:
    return triple("origin", origin, -(2**30), 2**30 - 1)


@operator("to_volume(Tensor feats, Tensor coords, int[] origin, SymInt[] box) -> Tensor")
def _scatter(feats: Tensor, coords: Tensor, origin: Sequence[int], box: Sequence[int]) -> Tensor:
    feats, coords = contiguous("feats", feats, "N", "C"), contiguous("coords", coords, "N", "4")
    volume = feats.new_zeros(box[0], feats.shape[1], *box[1:])
    _copy(feats, coords, origin, False, volume)
    return volume


@operator("from_volume(Tensor volume, Tensor coords, int[] origin) -> Tensor")
def _gather(volume: Tensor, coords: Tensor, origin: Sequence[int]) -> Tensor:
    volume = contiguous("volume", volume, "B", "C", "X", "Y", "Z")
    coords = contiguous("coords", coords, "N", "4")
    feats = volume.new_empty(coords.shape[0], volume.shape[1])
    _copy(volume, coords, origin, True, feats)
    return feats


@_scatter.gradient
class _ScatterFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        _, coords, ctx.origin, _ = args
        ctx.save_for_backward(coords)
        return _scatter(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(grad, *ctx.saved_tensors, ctx.origin), None, None, None


@_gather.gradient
class _GatherFunction(Function):
    @staticmethod
    def forward(ctx: Any, volume: Tensor, coords: Tensor, origin: Sequence[int]) -> Tensor:
        ctx.save_for_backward(coords)
        ctx.origin, ctx.box = origin, (volume.shape[0], *volume.shape[2:])
        return _gather(volume, coords, origin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _scatter(grad, *ctx.saved_tensors, ctx.origin, ctx.box), None, None


def _extent(coords: Tensor, origin: Triple) -> list[int]:
    """The shape that reaches from `origin` to the last voxel."""
    if coords.shape[0] == 0:
        return [0, 0, 0]
    low, high = torch.stack(coords[:, 1:].aminmax(dim=0)).tolist()
    raise_faults(coords.device)
    if any(x < first for x, first in zip(low, origin, strict=True)):
        raise ValueError(f"origin must be at most {tuple(low)} to hold every voxel, got {origin}")
    return [last - first + 1 for last, first in zip(high, origin, strict=True)]


def to_volume(feats: Tensor, level: Level, shape: Any, origin: Any, batch_size: Any) -> Tensor:
    coords, origin = level.coords, _origin(origin)
    if level.live is None:
        check_voxels(coords)
    else:
        padded_table(coords, level.live, coords, level.live, POINT)
        # Padding goes to the first cloud, before the start of every box.
        coords = coords.masked_fill(padding := level.padding(), -(2**31))
        coords[:, :1].masked_fill_(padding, 0)
    if shape is None:
        shape = level.shape if level.shape and origin == (0, 0, 0) else _extent(coords, origin)
    if batch_size is None:
        batch_size = level.count_clouds()
        raise_faults(coords.device)
    elif level.batch_size is not None:
        integer("batch_size", batch_size, level.batch_size)
    box = integer("batch_size", batch_size), *triple("shape", shape, 0, 2**31)
    cells = box[1] * box[2] * box[3]
    size = box[0] * feats.shape[1] * cells
    if type(size) is int and max(size, box[0] * cells, cells) >= 2**56:
        raise ValueError(f"the volume must have fewer than 2^56 elements, got a box of {box}")
    if not is_compiling() and coords.is_inference():
        coords = coords.clone()  # autograd cannot save it
    if feats.is_complex():
        return torch.complex(*(_scatter(x, coords, origin, box) for x in (feats.real, feats.imag)))
    return _scatter(feats, coords, origin, box)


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
