"""Furthest point sampling."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous, coordinates, integer, optional_contiguous
from torch_pcops._core.operator import operator, raw

_fill_samples = raw("furthest_point_sample")


@operator(
    "furthest_point_sample(Tensor points, SymInt num_samples, Tensor? lengths, Tensor? starts, "
    "SymInt start) -> Tensor"
)
def _sample(
    points: Tensor, num_samples: int, lengths: Tensor | None, starts: Tensor | None, start: int
) -> Tensor:
    points = coordinates("points", points, "B", "N", "D")
    if starts is not None:
        starts = contiguous("start", starts, *(("B",) if starts.dim() == 1 else ("B", "S")))
    samples = points.new_empty(
        points.shape[0], integer("num_samples", num_samples), dtype=torch.int64
    )
    _fill_samples(points, optional_contiguous("lengths", lengths, "B"), starts, start, samples)
    return samples


class FurthestPointSampleFunction(Function):
    """:func:`furthest_point_sample` as ``apply(points, num_samples, lengths=None, start=0)``."""

    @staticmethod
    def forward(
        ctx: Any,
        points: Tensor,
        num_samples: int,
        lengths: Tensor | None = None,
        start: int | Tensor = 0,
    ) -> Tensor:
        samples = furthest_point_sample(points, num_samples, lengths=lengths, start=start)
        ctx.mark_non_differentiable(samples)
        return samples

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None, None, None]:
        return None, None, None, None


def furthest_point_sample(
    points: Tensor, num_samples: int, *, lengths: Tensor | None = None, start: int | Tensor = 0
) -> Tensor:
    """Picks points one after another, each the furthest from all those picked before it.

    The result is exact, and the same on every device. Ties go to the lowest index, no index
    repeats, and a point with a NaN or infinite coordinate is never picked.

    Args:
        points: (B, N, D) floating coordinates. Up to three dimensions take the fast path.
        num_samples: the number of indices for each cloud, starts included.
        lengths: (B,) the number of valid points in each padded cloud.
        start: the first sample, as one index or (B,) indices; or a (B, S) set that opens the
            result. A start that is not finite, or is -1 in a tensor, is skipped; a cloud left with
            none starts on its first finite point. One outside its cloud, or given twice, is an
            IndexError.

    Returns:
        (B, num_samples) int64 indices, padded with -1 where a cloud runs out.

    Example:
        >>> line = torch.nn.functional.pad(torch.arange(11.0).view(1, 11, 1), (0, 2))
        >>> furthest_point_sample(line, 4)
        tensor([[ 0, 10,  5,  2]])
        >>> furthest_point_sample(line, 4, start=torch.tensor([[4, 10]]))
        tensor([[ 4, 10,  0,  7]])
    """
    if isinstance(start, Tensor):
        return _sample(points, num_samples, lengths, start, 0)
    return _sample(points, num_samples, lengths, None, integer("start", start, -(2**63), 2**63 - 1))
