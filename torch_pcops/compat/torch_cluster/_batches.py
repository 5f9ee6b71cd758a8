"""Turns torch_cluster's points and `batch` vectors into packed clouds."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer, tensor
from torch_pcops.compat._shared import packed


def rows_of(name: str, value: Any) -> Tensor:
    """`value` as (N, D), outside autograd."""
    if not isinstance(value, Tensor) or value.dim() == 0:
        tensor(name, value, "N", "D")
    value = value.detach() if value.requires_grad else value
    return value[:, None] if value.dim() == 1 else value.flatten(1)


def _clouds_in(name: str, batch: Tensor, points: Tensor) -> int:
    """Checks `batch`, with one synchronisation."""
    if len(packed.indices(name, batch, "N")) != len(points) or batch.device != points.device:
        got = f"{len(batch)} on {batch.device}"
        raise ValueError(f"{name} must have {len(points)} entries on {points.device}, got {got}")
    if len(batch) == 0:
        return 0
    packed.refuse_tracing("the number of clouds")
    # Steps from 0 to the first entry, between the entries, and from the last back to 0.
    steps = torch.constant_pad_nd(batch, (1, 1)).diff()
    least, back = torch.stack([steps[:-1].min(), steps[-1]]).tolist()
    if least < 0:
        raise ValueError(f"{name} must be sorted, and not negative")
    return 1 - back


def ptrs(batch_size: int | None, **batches: tuple[Tensor | None, Tensor]) -> list[Tensor]:
    """The `ptr` of each (batch, points), over the same clouds. No batch means cloud 0."""
    distinct = {
        (id(batch), len(x)): (name, batch, x)
        for name, (batch, x) in batches.items()
        if batch is not None
    }
    needed = max([1, *(_clouds_in(*given) for given in distinct.values())])
    count = needed if batch_size is None else integer("batch_size", batch_size, needed)
    made: dict[tuple[int, int], Tensor] = {}
    for batch, x in batches.values():
        if (id(batch), len(x)) not in made:
            clouds = torch.arange(integer("the number of clouds", count) + 1, device=x.device)
            made[id(batch), len(x)] = (
                clouds.clamp_(max=1) * len(x)
                if batch is None
                else torch.searchsorted(batch.contiguous(), clouds)
            )
    return [made[id(batch), len(x)] for batch, x in batches.values()]


def pair(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Both sets of points and their `ptr`. Points that search themselves stay one tensor."""
    points = rows_of("x", x)
    others = points if y is x else rows_of("y", y)
    if points.shape[1] != others.shape[1]:
        raise ValueError(
            f"x and y must have the same width, got {points.shape[1]} and {others.shape[1]}"
        )
    if points.device != others.device:
        raise ValueError(f"x and y must be on one device, got {points.device} and {others.device}")
    if batch_x is None and batch_y is None and batch_size in (None, 1):
        return points, others, None, None
    ptr_x, ptr_y = ptrs(batch_size, batch_x=(batch_x, points), batch_y=(batch_y, others))
    return points, others, ptr_x, ptr_y
