"""The per-point MLP inside the point layers, with batch statistics that leave padding out."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from torch_pcops._core.arguments import integer
from torch_pcops._core.torch_internals import is_watched
from torch_pcops._ops.rows.batch_norm import batch_norm


def _normalize_and_rectify(norm: nn.Module, rows: Tensor, mask: tuple[Any, Any]) -> Tensor:
    if type(norm) is nn.BatchNorm1d and not is_watched(norm):
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
        options = norm.training, norm.momentum, norm.eps, True
        return batch_norm(rows, norm.weight, norm.bias, None, running, *options, mask)
    valid = mask[0]
    if not norm.training:
        return norm(rows).relu().where(valid[:, None], 0)
    # Another norm, or a hook, must not see the padding. Removing it synchronises.
    kept = norm(rows[valid]).relu()
    return kept.new_zeros(rows.shape).index_put_((valid,), kept)


class SharedMLP(nn.Module):
    """A linear map, batch norm and ReLU for each entry of `channels`, along the last axis."""

    def __init__(self, in_channels: int, channels: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(channels, Sequence) or not channels:
            raise ValueError(f"channels must be a non-empty sequence of widths, got {channels!r}")
        widths = [in_channels, *(integer("channels", width, 1) for width in channels)]
        self.linears = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])
        self.out_channels = widths[-1]

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """`valid` is (...) bool for `x` (..., C). Padding must be finite, and ends as 0."""
        rows = x.flatten(0, -2)
        mask = valid.flatten().contiguous(), valid.sum()
        for linear, norm in zip(self.linears, self.norms, strict=True):
            rows = _normalize_and_rectify(norm, linear(rows), mask)
        return rows.view(*x.shape[:-1], self.out_channels)
