"""What the ONNX forms share: loops, checks, and the layout and distances of clouds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_pcops._core.operator import ONNX_FORMS

_Form = TypeVar("_Form", bound=Callable[..., Any])


def form_of(*names: str) -> Callable[[_Form], _Form]:
    """Decorates the ONNX form of the operators `names`."""

    def register(form: _Form) -> _Form:
        ONNX_FORMS.update(dict.fromkeys(names, form))
        return form

    return register


def scan(
    step: Callable[..., Sequence[Tensor]],
    state: list[Tensor],
    items: list[Tensor],
    shared: list[Tensor],
) -> Sequence[Tensor]:
    """ONNX's Scan: ``step(*state, *items, *shared)`` returns the next state, and then results.

    Gives the results, stacked. `items` must not be empty, and `step` must use no other tensor.
    """
    outputs = torch.ops.higher_order.scan(step, state, items, tuple(shared))
    return outputs[len(state) :]


def checked(x: Tensor, valid: Tensor) -> Tensor:
    """`x`, if all of `valid` holds. ONNX cannot raise an error, but its runtimes check indices."""
    return x[None].index_select(0, (~valid).long().sum()[None])[0]


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def padded(x: Tensor, dim: int, count: int, value: float) -> Tensor:
    """`x`, followed along `dim` by `count` times `value`."""
    shape = list(x.shape)
    shape[dim] = count
    return torch.cat([x, x.new_full(shape, value)], dim)


def counting(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def segment_of_rows(ptr: Tensor, rows: int, partial: bool = False) -> Tensor:
    """Each row's segment. With `partial`, `ptr` may leave out rows at either end, which get -1."""
    ptr = ptr.long()
    marks = ptr.new_zeros(rows + 1).scatter_add(0, ptr, torch.ones_like(ptr))
    segments = marks.cumsum(0)[:rows] - 1
    covers = (ptr[0] >= 0) if partial else (ptr[0] == 0) & (ptr[-1] == rows)
    rises = ptr[1:] >= ptr[:-1]
    return checked(
        segments.where(segments < ptr.shape[0] - 1, -1), torch.cat([covers[None], rises])
    )


def as_batch(points: Tensor, lengths: Tensor | None, ptr: Tensor | None) -> tuple[Tensor, Tensor]:
    """The points as (B, N, D), packed ones with B = 1, and (B, N): the cloud of each within its
    row of the batch, or -1 for padding.
    """
    points = widened(points.detach() if points.dim() == 3 else points.detach()[None])
    size = points.shape[1]
    if ptr is not None:
        return points, segment_of_rows(ptr, size)[None]
    if lengths is None:
        return points, points.new_zeros(points.shape[:2], dtype=torch.int64)
    lengths = checked(lengths.long(), (lengths >= 0) & (lengths <= size))
    return points, (counting(size, points) < lengths[:, None]).long() - 1


def finite_only(points: Tensor, clouds: Tensor) -> Tensor:
    """`clouds`, with -1 also for each point that is not finite."""
    return clouds.where((points.abs() < math.inf).all(2), -1)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Between points (..., D) that broadcast, rounded as in csrc/common/distance.h.

    ONNX has no fused multiply-add. The product of two float32 is exact in float64, so a float64
    sum that is then rounded stands in for it.
    """
    ones = [1] * int(a.shape[-1])  # unlike an index, this split fails on any other size
    axes = zip(a.split(ones, -1), b.split(ones, -1), strict=True)
    gaps = [x.squeeze(-1) - y.squeeze(-1) for x, y in axes]
    first, *others = (gaps[1], gaps[0], gaps[2]) if len(gaps) == 3 else gaps
    total = first * first
    for gap in others:
        total = (gap.double() * gap.double() + total.double()).to(a.dtype)
    return total


def first_indices(mask: Tensor, k: int) -> Tensor:
    """The first `k` places along the last axis at which `mask` holds, padded with -1."""
    # ONNX's TopK gives equal values in the order of their indices.
    hit, idx = padded(mask.float(), -1, k, 0).topk(k)
    return idx.where(hit > 0, -1)
