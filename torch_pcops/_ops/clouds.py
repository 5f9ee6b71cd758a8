"""A batch of clouds: its layout, and the checks that come before any copy or allocation."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import contiguous, coordinates, integer, tensor


def is_packed(points: Any, ptr: Tensor | None) -> bool:
    """Whether `points` are clouds end to end. Without a `ptr`, (N, D) points are one cloud."""
    return ptr is not None or (isinstance(points, Tensor) and points.dim() == 2)


def _is_ready(points: Any, rank: int) -> bool:
    """Whether `points` can go to a raw operator as they are, which makes all other checks."""
    return (
        type(points) is Tensor
        and points.dtype is torch.float32
        and points.layout is torch.strided
        and points.dim() == rank
        and points.is_contiguous()
    )


def _dims(packed: bool, size: str) -> tuple[str, ...]:
    return (size, "D") if packed else ("B", size, "D")


def _check_rows(name: str, points: Any, dims: tuple[str, ...]) -> None:
    """An expanded tensor takes no memory until it is copied, so its size is checked first."""
    rows = math.prod(tensor(name, points, *dims).shape[:-1])
    if type(rows) is int and rows >= 2**31:
        raise ValueError(f"{name} must hold fewer than 2^31 points, got {rows}")


def cloud_points(name: str, points: Any, packed: bool, size: str = "N") -> Tensor:
    """`points` as contiguous coordinates, (size, D) if `packed` and otherwise (B, size, D)."""
    if _is_ready(points, 3 - packed):
        return points
    _check_rows(name, points, _dims(packed, size))
    return coordinates(name, points, *_dims(packed, size))


def cloud_sizes(
    prefix: str, lengths: Tensor | None, ptr: Tensor | None, packed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The contiguous arguments ``{prefix}lengths`` and ``{prefix}ptr``."""
    if lengths is None:
        if ptr is None:
            return None, None
        ptr = contiguous(f"{prefix}ptr", ptr, "B + 1")
        if ptr.numel() == 0:
            raise ValueError(
                f"{prefix}ptr must have an entry for each cloud and one more, got none"
            )
        return None, ptr
    if packed:
        raise ValueError(
            f"{prefix}lengths is for padded points of shape (B, N, D); packed ones take {prefix}ptr"
        )
    return contiguous(f"{prefix}lengths", lengths, "B"), None


def cloud_of_rows(ptr: Tensor, rows: int) -> Tensor:
    """The cloud of each row. It is one that exists, whatever `ptr` holds."""
    ends = ptr[1:-1].contiguous()
    return torch.searchsorted(ends, torch.arange(rows, device=ptr.device), right=True)


def size_bound(max_points: int | None, packed: bool) -> int:
    """`max_points` as a raw operator takes it, with -1 for None."""
    if max_points is None:
        return -1
    if not packed:
        raise ValueError("max_points is for packed points of shape (N, D), and these are padded")
    return integer("max_points", max_points, high=2**63 - 1)


def _copy_both(
    names: tuple[str, ...], query: Tensor, points: Tensor, packed: bool
) -> tuple[Tensor, Tensor]:
    query_dims, dims = _dims(packed, "M"), _dims(packed, "N")
    _check_rows(names[0], query, query_dims)
    _check_rows(names[1], points, dims)
    if query.shape[:-2] != points.shape[:-2] or query.shape[-1] != points.shape[-1]:
        raise ValueError(
            f"{names[1]} must have shape ({', '.join(dims)}) to match {names[0]} of shape "
            f"{tuple(query.shape)}, got {tuple(points.shape)}"
        )
    queries = coordinates(names[0], query, *query_dims)
    return queries, queries if points is query else coordinates(names[1], points, *dims)


def cloud_pairs(
    names: tuple[str, str, str, str],
    query: Tensor,
    points: Tensor,
    query_lengths: Tensor | None,
    lengths: Tensor | None,
    query_ptr: Tensor | None = None,
    ptr: Tensor | None = None,
    max_points: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, int]:
    """The first arguments of a raw search. `names` has those of both batches, and then what goes
    before "lengths" and "ptr" for each.
    """
    if (query_ptr is None) != (ptr is None):
        raise ValueError(f"{names[2]}ptr and {names[3]}ptr must be given together")
    packed = is_packed(query, ptr)
    if not (_is_ready(query, 3 - packed) and (points is query or _is_ready(points, 3 - packed))):
        query, points = _copy_both(names, query, points, packed)
    if query_lengths is not None or ptr is not None:
        query_lengths, query_ptr = cloud_sizes(names[2], query_lengths, query_ptr, packed)
    if lengths is not None or ptr is not None:
        lengths, ptr = cloud_sizes(names[3], lengths, ptr, packed)
    return query, points, query_lengths, lengths, query_ptr, ptr, size_bound(max_points, packed)
