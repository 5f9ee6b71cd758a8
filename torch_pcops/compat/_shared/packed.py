"""What the drop-ins for packed clouds share: divisions, sampling, whole balls and buffers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import contiguous, integer, number, tensor
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.clouds import cloud_of_rows as cloud_of_rows
from torch_pcops._ops.neighbors import ball_query
from torch_pcops._ops.sampling import sampled_points

_fill_samples = raw("packed_sample")

# The most entries in one table of candidates, which bounds the memory of `whole_balls`.
_MOST_CANDIDATES = 2**25


def points3(name: str, value: Any) -> Tensor:
    """`value` outside autograd, if it is packed 3D points."""
    if tensor(name, value, "N", "3").shape[1] != 3:
        raise ValueError(f"{name} must have shape (N, 3), got {tuple(value.shape)}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must be of a floating type, got {value.dtype}")
    return value.detach() if value.requires_grad else value


def indices(name: str, value: Any, *dims: str) -> Tensor:
    if tensor(name, value, *dims).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {value.dtype}")
    return value


def ptr_of_ends(name: str, ends: Any) -> Tensor:
    """The `ptr` of clouds that end at `ends`."""
    return torch.constant_pad_nd(indices(name, ends, "B"), (1, 0))


def ptr_of_counts(name: str, counts: Any) -> Tensor:
    return ptr_of_ends(name, indices(name, counts, "B").cumsum(0))


def refuse_tracing(what: str) -> None:
    """A trace would keep a size that is read from the data, and use it for any other input."""
    if torch.jit.is_tracing():
        raise NotImplementedError(f"{what} depends on the data, and so cannot be traced")


def host_ptr(name: str, ptr: Tensor, rows: int) -> list[int]:
    """`ptr` as a list, checked. This synchronises."""
    refuse_tracing(f"what follows from {name}")
    bounds: list[int] = ptr.tolist()
    if bounds[:1] != [0] or bounds[-1] != rows or bounds != sorted(bounds):
        raise ValueError(f"{name} must divide {rows} rows among the clouds, in rising order")
    return bounds


@operator(
    "legacy_packed_sample(Tensor xyz, Tensor ptr, Tensor sample_ptr, SymInt total, Tensor? starts, "
    "bool cluster) -> Tensor"
)
def sample(
    xyz: Tensor, ptr: Tensor, sample_ptr: Tensor, total: int, starts: Tensor | None, cluster: bool
) -> Tensor:
    """(total,) int32 rows. Ties fall as in pointops and OpenPCDet, or else in torch_`cluster`.

    A cloud that runs out repeats its first point. `starts` are rows in that order of ties.
    """
    xyz = sampled_points("xyz", xyz, True)
    idx = xyz.new_empty(integer("the number of samples", total), dtype=torch.int32)
    ptr, sample_ptr = contiguous("ptr", ptr, "B + 1"), contiguous("sample_ptr", sample_ptr, "B + 1")
    _fill_samples(xyz, ptr, sample_ptr, starts, cluster, idx)
    return idx


def radius_of(name: str, value: Any) -> float:
    if not (radius := number(name, value)) >= 0:
        raise ValueError(f"{name} must not be negative or NaN, got {radius}")
    return radius


def whole_balls(
    query: Tensor,
    points: Tensor,
    radius: float,
    query_ptr: Tensor,
    ptr: Tensor,
    width: int,
    most: int,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each query's row once, with all points of its ball up to `most`, a part at a time.

    Most balls are far smaller than the largest. So all are sought in a table of `width`, and those
    that fill it are sought again in a wider one. `query_ptr` must have been checked.
    """
    waiting = torch.arange(len(query), device=query.device)
    while len(waiting):
        width = max(min(width, most), 1)
        again = []
        for rows in waiting.split(max(_MOST_CANDIDATES // width, 1)):
            part, part_ptr = query, query_ptr
            if len(rows) < len(query):
                part, part_ptr = query[rows], torch.searchsorted(rows, query_ptr.long())
            table = ball_query(part, points, radius, width, query_ptr=part_ptr, ptr=ptr)
            if width < most and table[:, -1].amax().item() >= 0:
                full = table[:, -1] >= 0
                whole = (~full).nonzero()[:, 0]
                again.append(rows[full])
                rows, table = rows[whole], table[whole]
            yield rows, table
        if not again:
            return
        waiting, width = torch.cat(again), 4 * width


def check_sizes(**pairs: tuple[Any, int]) -> None:
    """Each keyword is a size that the caller states, and the one that its tensors have."""
    for name, (stated, actual) in pairs.items():
        if integer(name, stated, high=2**63 - 1) != actual:
            raise ValueError(f"{name} must be {actual}, as the tensors' shapes say, got {stated}")


def buffer(name: str, value: Any, like: Tensor) -> Tensor:
    """`value` outside autograd, if it can take the result `like`."""
    tensor(name, value, *map(str, like.shape))
    if value.shape != like.shape or value.device != like.device:
        got = f"{tuple(value.shape)} on {value.device}"
        raise ValueError(f"{name} must have shape {tuple(like.shape)} on {like.device}, got {got}")
    if not like.is_floating_point():
        indices(name, value, *map(str, like.shape))
    elif not value.is_floating_point():
        raise TypeError(f"{name} must be of a floating type, got {value.dtype}")
    if value.layout is not torch.strided or not value.is_contiguous():
        raise ValueError(f"{name} must be dense and contiguous")
    return value.detach()


def fill(name: str, value: Any, result: Tensor) -> None:
    buffer(name, value, result).copy_(result.detach())


def add_to(name: str, value: Any, result: Tensor) -> None:
    buffer(name, value, result).add_(result.detach())
