"""Mutual matches between two lists of indices."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import contiguous
from torch_pcops._core.operator import operator, raw

_fill_mutual = raw("crosscheck")


@operator("crosscheck(Tensor forward, Tensor backward) -> Tensor")
def _crosscheck(forward: Tensor, backward: Tensor) -> Tensor:
    if isinstance(forward, Tensor) and forward.ndim == 1:
        forward, backward = (
            contiguous("forward", forward, "N"),
            contiguous("backward", backward, "M"),
        )
    else:
        forward = contiguous("forward", forward, "B", "N")
        backward = contiguous("backward", backward, "B", "M")
    mutual = torch.empty_like(forward, dtype=torch.bool)
    _fill_mutual(forward, backward, mutual)
    return mutual


@_crosscheck.gradient
class CrosscheckFunction(Function):
    """:func:`crosscheck` as ``apply(forward, backward)``."""

    @staticmethod
    def forward(ctx: Any, forward: Tensor, backward: Tensor) -> Tensor:
        mutual = _crosscheck(forward, backward)
        ctx.mark_non_differentiable(mutual)
        return mutual

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        return None, None


def crosscheck(forward: Tensor, backward: Tensor) -> Tensor:
    """Marks the matches that hold in both directions: ``backward[forward[i]] == i``.

    Args:
        forward: (N,) or (B, N) int32 or int64 positions in `backward`. A negative one matches
            nothing; one past the end is an IndexError.
        backward: (M,) or (B, M) positions in `forward`. Batches are checked row by row.

    Returns:
        bool, of `forward`'s shape.

    Example:
        >>> crosscheck(torch.tensor([1, 1, -1]), torch.tensor([2, 0]))
        tensor([ True, False, False])
    """
    return _crosscheck(forward, backward)
