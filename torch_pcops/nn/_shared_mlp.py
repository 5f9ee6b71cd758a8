"""The per-point MLP inside the point layers, with batch statistics that leave padding out."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torch_pcops._core.arguments import integer
from torch_pcops._core.operator import is_eager
from torch_pcops._core.torch_internals import is_watched
from torch_pcops._ops.rows.batch_norm import normalize
from torch_pcops._ops.rows.batch_norm_max import normalized_max

_LEAST_SPREAD = 16  # fewer channels cost less to spread than the first layer's result
# The shortcuts save passes over so many values, for some twenty small operations. An eager GPU
# waits for the host to start each of those. The limits are crossovers on an H100.
_LEAST_VALUES, _LEAST_VALUES_IF_WAITING = 2**22, 2**27


def _normalize_and_rectify(norm: nn.Module, rows: Tensor, mask: tuple[Any, Any]) -> Tensor:
    if type(norm) is nn.BatchNorm1d and not is_watched(norm):
        return normalize(norm, rows, True, None, mask)
    valid = mask[0]
    if not norm.training:
        return norm(rows).relu().where(valid[:, None], 0)
    # Another norm, or a hook, must not see the padding. Removing it synchronises.
    kept = norm(rows[valid]).relu()
    return kept.new_zeros(rows.shape).index_put_((valid,), kept)


def _may_shorten(linear: Any, like: Tensor, rows: int) -> bool:
    """Whether a shortcut may replace `linear` on so many rows, and pays."""
    if type(linear) is not nn.Linear or not is_eager(like):
        return False
    waits = like.is_cuda and not torch.cuda.is_current_stream_capturing()
    pays = rows * linear.out_features >= (_LEAST_VALUES_IF_WAITING if waits else _LEAST_VALUES)
    return pays and linear.bias is None and not is_watched(linear)


def _pools_early(rows: Tensor, linear: nn.Module, norm: nn.Module) -> bool:
    plain = type(norm) is nn.BatchNorm1d and norm.affine and not is_watched(norm)
    return plain and _may_shorten(linear, rows, rows.shape[0])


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
        return self.finish(self.begin(x), valid)

    def begin(self, x: Tensor) -> Tensor:
        """The first linear map, as rows."""
        return self.linears[0](x.flatten(0, -2))

    def spreads(self, features: Tensor, rows: int) -> bool:
        """Whether to use `begin_spread`, from (B, C, N) `features` to so many rows."""
        wide = features.shape[1] >= _LEAST_SPREAD and not is_watched(self)
        return wide and _may_shorten(next(iter(self.linears)), features, rows)

    def begin_spread(
        self, sources: Tensor, spread: Callable[[Tensor], Tensor], own: Tensor | None, first: bool
    ) -> Tensor:
        """`begin` on the rows ``spread(sources)``, joined to `own` channels that may come `first`.

        `spread` takes and mixes rows, which commutes with the linear map. So that runs once for
        each source, and not for each of the many rows that it reaches.
        """
        weight: Any = self.linears[0].weight
        if own is None:
            return spread(nn.functional.linear(sources, weight))
        order = 1 if first else -1
        of_own, of_sources = weight.split([own.shape[1], sources.shape[1]][::order], 1)[::order]
        rows = spread(nn.functional.linear(sources, of_sources))
        return rows.addmm_(own.to(rows.dtype), of_own.T.to(rows.dtype))

    def finish(self, rows: Tensor, valid: Tensor, pool: bool = False) -> Tensor:
        """All that follows `begin`. With `pool`, the maximum along the last axis of `valid`, in
        which that must not change.
        """
        mask = valid.flatten().contiguous(), valid.sum()
        layers: list[Any] = list(zip(self.linears, self.norms, strict=True))
        for place, (linear, norm) in enumerate(layers):
            if pool and 0 < place == len(layers) - 1 and _pools_early(rows, linear, norm):
                pooled = normalized_max(rows, linear.weight, norm, valid.flatten(0, -2), mask[1])
                return pooled.view(*valid.shape[:-1], self.out_channels)
            rows = _normalize_and_rectify(norm, linear(rows) if place else rows, mask)
        rows = rows.view(*valid.shape, self.out_channels)
        return rows.max(-2).values if pool else rows
