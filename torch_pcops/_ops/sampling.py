"""Furthest point sampling."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, integer, optional_contiguous
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.clouds import cloud_points, cloud_sizes, is_packed, size_bound

_fill_samples = raw("furthest_point_sample")

_MOST_POINTS = 2**30


def sampled_points(name: str, points: Any, packed: bool, largest: int | None = None) -> Tensor:
    """`points` as contiguous coordinates. Their size is checked first: they may be expanded.

    `largest` bounds the clouds, and is by default all that the shape allows.
    """
    n = points.shape[-2] if isinstance(points, Tensor) and points.dim() >= 2 else 0
    if type(n) is int and n > _MOST_POINTS and (largest is None or largest > _MOST_POINTS):
        raise ValueError(f"a cloud of {name} must hold at most 2^30 points, got {n}")
    return cloud_points(name, points, packed)


@operator(
    "furthest_point_sample(Tensor points, SymInt num_samples, Tensor? lengths, Tensor? starts, "
    "SymInt start, Tensor? ptr=None, Tensor? sample_ptr=None, SymInt? max_points=None) -> Tensor"
)
def _sample(
    points: Tensor,
    num_samples: int,
    lengths: Tensor | None,
    starts: Tensor | None,
    start: int,
    ptr: Tensor | None = None,
    sample_ptr: Tensor | None = None,
    max_points: int | None = None,
) -> Tensor:
    packed, num_samples = is_packed(points, ptr), integer("num_samples", num_samples)
    lengths, ptr = cloud_sizes("", lengths, ptr, packed)
    bound = size_bound(max_points, packed)
    points = sampled_points("points", points, packed, max_points)
    if starts is not None:
        starts = contiguous("start", starts, *(("B",) if starts.dim() == 1 else ("B", "S")))
    if sample_ptr is None:
        batch = points.shape[0] if not packed else 1 if ptr is None else ptr.shape[0] - 1
        samples = points.new_empty(batch, num_samples, dtype=torch.int64)
    elif ptr is None:
        raise ValueError("sample_ptr needs ptr, which divides packed points among the clouds")
    else:
        sample_ptr = optional_contiguous("sample_ptr", sample_ptr, "B + 1")
        samples = points.new_empty(num_samples, dtype=torch.int64)
    _fill_samples(points, lengths, ptr, sample_ptr, bound, starts, start, samples)
    return samples


class FurthestPointSampleFunction(Function):
    """:func:`furthest_point_sample` as ``apply(points, num_samples, lengths=None, start=0)``.

    `ptr`, `sample_ptr` and `max_points` may follow.
    """

    @staticmethod
    def forward(
        ctx: Any,
        points: Tensor,
        num_samples: int,
        lengths: Tensor | None = None,
        start: int | Tensor = 0,
        ptr: Tensor | None = None,
        sample_ptr: Tensor | None = None,
        max_points: int | None = None,
    ) -> Tensor:
        samples = furthest_point_sample(
            points,
            num_samples,
            lengths=lengths,
            start=start,
            ptr=ptr,
            sample_ptr=sample_ptr,
            max_points=max_points,
        )
        ctx.mark_non_differentiable(samples)
        return samples

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * 7


def furthest_point_sample(
    points: Tensor,
    num_samples: int,
    *,
    lengths: Tensor | None = None,
    start: int | Tensor = 0,
    ptr: Tensor | None = None,
    sample_ptr: Tensor | None = None,
    max_points: int | None = None,
) -> Tensor:
    """Picks points one after another, each the furthest from all those picked before it.

    The result is exact, and the same on every device. Ties go to the lowest index, no index
    repeats, and a point with a NaN or infinite coordinate is never picked.

    Args:
        points: (B, N, D) padded or (P, D) packed floating coordinates. Up to three dimensions take
            the fast path.
        num_samples: the number of indices for each cloud, starts included; with `sample_ptr`, for
            all clouds together.
        lengths: (B,) the number of valid points in each padded cloud.
        start: the first sample, as one index or (B,) indices; or a (B, S) set that opens the
            result. A start that is not finite, or is -1 in a tensor, is skipped; a cloud left with
            none starts on its first finite point. One outside its cloud, or given twice, is an
            IndexError. For packed clouds a tensor holds rows of `points`, and an integer counts
            within each cloud.
        ptr: (B + 1,) packed cloud b is ``points[ptr[b] : ptr[b + 1]]``. Without it, (P, D) points
            are one cloud.
        sample_ptr: (B + 1,) cloud b fills ``result[sample_ptr[b] : sample_ptr[b + 1]]``, and takes
            as many of its starts as fit there.
        max_points: a bound on the largest packed cloud, which can save launches on CUDA. A false
            one is a ValueError.

    Returns:
        (B, num_samples) int64 indices, or (num_samples,) with `sample_ptr`, padded with -1 where
        a cloud runs out. Those of packed clouds are rows of `points`.

    Example:
        >>> line = torch.nn.functional.pad(torch.arange(11.0).view(1, 11, 1), (0, 2))
        >>> furthest_point_sample(line, 4)
        tensor([[ 0, 10,  5,  2]])
        >>> furthest_point_sample(line, 4, start=torch.tensor([[4, 10]]))
        tensor([[ 4, 10,  0,  7]])
        >>> ptr, sample_ptr = torch.tensor([0, 7, 11]), torch.tensor([0, 3, 5])
        >>> furthest_point_sample(line[0], 5, ptr=ptr, sample_ptr=sample_ptr)
        tensor([ 0,  6,  3,  7, 10])
    """
    if isinstance(start, Tensor):
        return _sample(points, num_samples, lengths, start, 0, ptr, sample_ptr, max_points)
    start = integer("start", start, -(2**63), 2**63 - 1)
    return _sample(points, num_samples, lengths, None, start, ptr, sample_ptr, max_points)
