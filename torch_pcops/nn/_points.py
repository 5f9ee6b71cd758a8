"""The two layers of PointNet++, on padded batches."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from torch_pcops._core.arguments import integer, tensor
from torch_pcops._core.torch_internals import is_watched
from torch_pcops._ops.gather import gather_points, group_points, interpolate_points
from torch_pcops._ops.neighbors import ball_query, knn
from torch_pcops._ops.rows.gather import gather_rows, interpolate_rows
from torch_pcops._ops.sampling import furthest_point_sample
from torch_pcops.nn._shared_mlp import SharedMLP


def _check_cloud(prefix: str, points: Any, features: Any, channels: int) -> None:
    b, n, axes = tensor(f"{prefix}points", points, "B", "N", "3").shape
    if axes != 3 or n == 0:
        shape = tuple(points.shape)
        raise ValueError(f"{prefix}points must have shape (B, N, 3) with N above 0, got {shape}")
    if features is None and channels == 0:
        return
    shape = tuple(tensor(f"{prefix}features", features, "B", "C", "N").shape)
    if shape != (b, channels, n):
        raise ValueError(
            f"{prefix}features must have shape (B={b}, C={channels}, N={n}), got {shape}"
        )


def present(points: Tensor, lengths: Tensor | None) -> Tensor:
    """(B, N) bool: the points that are finite and not padding."""
    valid = points.detach().abs().amax(2) < math.inf
    if lengths is not None:
        valid &= torch.arange(points.shape[1], device=points.device) < lengths[:, None]
    return valid


def zero_padding(x: Tensor, valid: Tensor) -> Tensor:
    return x.where(valid[..., None], 0)


def _rows(features: Tensor, valid: Tensor) -> Tensor:
    """(B, C, N) as (B * N, C)."""
    return zero_padding(features.mT, valid).flatten(0, 1)


def _into_rows(idx: Tensor, points: Tensor) -> Tensor:
    """(B, M, K) indices into each cloud, as (B * M, K) indices into `_rows`."""
    firsts = torch.arange(points.shape[0], device=idx.device) * points.shape[1]
    return idx.where(idx < 0, idx + firsts[:, None, None]).flatten(0, 1)


def _radius(value: Any) -> float:
    if not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"radius must be a positive number, got {value!r}")
    return float(value)


class SetAbstraction(nn.Module):
    """Samples centres, and pools an MLP over the points near each.

    The MLP sees each neighbour's offset from its centre, followed by its features. A ball with
    fewer than `k` points repeats its first. Without `num_samples` the layer is global: it pools
    the whole cloud, on absolute coordinates, into one point at the origin.

    Args:
        in_channels: the features of each point, which may be 0.
        channels: the MLP's widths. For several scales, one sequence of widths for each radius.
        num_samples: the number of centres, chosen by furthest point sampling.
        radius: the balls' radius, or one for each scale. The scales' results are concatenated.
        k: the most points taken from a ball: one number, or one for each scale.

    Attributes:
        out_channels: the features of each centre.

    Example:
        >>> layer = SetAbstraction(0, [[8, 16], [8, 32]], num_samples=20, radius=[0.2, 0.4], k=16)
        >>> points, features, lengths = layer(torch.rand(2, 99, 3), lengths=torch.tensor([99, 7]))
        >>> points.shape, features.shape, lengths
        (torch.Size([2, 20, 3]), torch.Size([2, 48, 20]), tensor([20,  7]))
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int] | Sequence[Sequence[int]],
        *,
        num_samples: int | None = None,
        radius: float | Sequence[float] | None = None,
        k: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not (num_samples is None) == (radius is None) == (k is None):
            raise ValueError("give all of num_samples, radius and k, or none for a global layer")
        self.in_channels = integer("in_channels", in_channels)
        self.num_samples = None if num_samples is None else integer("num_samples", num_samples, 1)
        radii = [] if radius is None else radius if isinstance(radius, Sequence) else [radius]
        ks = k if isinstance(k, Sequence) else [k] * len(radii)
        scales: Sequence[Any] = channels if isinstance(radius, Sequence) else [channels]
        if radius is not None and not 0 < len(radii) == len(scales) == len(ks):
            raise ValueError(
                "channels and k must have one entry for each radius, "
                f"got channels={channels}, radius={radius} and k={k}"
            )
        self.radius = tuple(_radius(value) for value in radii)
        self.k = tuple(integer("k", value, 1) for value in ks)
        mlps = [SharedMLP(3 + self.in_channels, widths) for widths in scales]
        self.mlps = nn.ModuleList(mlps)
        self.out_channels = sum(mlp.out_channels for mlp in mlps)

    def extra_repr(self) -> str:
        if self.num_samples is None:
            return "global"
        return f"num_samples={self.num_samples}, radius={self.radius}, k={self.k}"

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Abstracts a batch of clouds.

        Args:
            points: (B, N, 3).
            features: (B, in_channels, N), or None if there are none.
            lengths: (B,), the valid prefix of each cloud. Padding may hold anything, and stays
                out of the results, the gradients and the batch statistics. So does a point that
                is not finite, with or without lengths.

        Returns:
            The centres (B, M, 3), their features (B, out_channels, M) and their lengths (B,), with
            zeros as padding. The lengths are None if none were given and N is at least M; a cloud
            that then runs out of finite points gets NaN centres, which later layers ignore.
        """
        _check_cloud("", points, features, self.in_channels)
        chosen = furthest_point_sample(points, self.num_samples or 1, lengths=lengths)
        found = chosen >= 0
        padded = lengths is not None or points.shape[1] < chosen.shape[1]
        new_lengths = found.sum(1) if padded else None
        # Offsets are taken at full precision, whatever the MLP then computes in.
        xyz = points.mT.to(torch.promote_types(points.dtype, torch.float32)).contiguous()
        if self.num_samples is None:
            pooled = self._pool_cloud(xyz, features, present(points, lengths))
            origin = points.new_zeros(points.shape[0], 1, 3)
            return (
                origin if padded else origin.where(found[..., None], math.nan),
                pooled,
                new_lengths,
            )

        centres = gather_points(xyz, chosen)
        queries = (centres if padded else centres.where(found[:, None], math.nan)).mT
        queries = queries.to(points.dtype).contiguous()
        scales = []
        mlp: Any
        for mlp, radius, k in zip(self.mlps, self.radius, self.k, strict=True):
            idx = ball_query(queries, points, radius, k, query_lengths=new_lengths, lengths=lengths)
            idx = idx.where(idx >= 0, idx[..., :1])
            offsets = group_points(xyz, idx) - centres[..., None]
            if features is not None and mlp.spreads(features, idx.numel()):
                sources, own = _rows(features, present(points, lengths)), offsets.movedim(1, -1)
                spread = partial(gather_rows, idx=_into_rows(idx, points).flatten())
                rows = mlp.begin_spread(sources, spread, own.flatten(0, 2), first=True)
            else:
                x = self._join(offsets, None if features is None else group_points(features, idx))
                if is_watched(mlp):
                    scales.append(mlp(x, idx >= 0).max(2).values)
                    continue
                rows = mlp.begin(x)
            scales.append(mlp.finish(rows, idx >= 0, pool=True))
        pooled = torch.cat(scales, 2) if len(scales) > 1 else scales[0]
        return queries, pooled.mT.contiguous(), new_lengths

    def _pool_cloud(self, xyz: Tensor, features: Tensor | None, valid: Tensor) -> Tensor:
        x = self.mlps[0](zero_padding(self._join(xyz, features), valid), valid)
        # After a ReLU, zero never wins over a real point.
        return x.max(1).values[..., None]

    def _join(self, xyz: Tensor, features: Tensor | None) -> Tensor:
        """The MLP's input, with channels last."""
        if features is None:
            return xyz.movedim(1, -1).to(next(self.parameters()).dtype)
        return torch.cat([xyz.movedim(1, -1).to(features.dtype), features.movedim(1, -1)], -1)


class FeaturePropagation(nn.Module):
    """Carries features from a coarse cloud to a fine one.

    Each fine point takes the mean of its `k` nearest coarse points' features, weighted by inverse
    distance. An MLP then sees that, followed by the point's own features.

    Args:
        in_channels: the features of each fine point, which may be 0.
        coarse_channels: the features of each coarse point.
        channels: the MLP's widths.
        k: the number of coarse points to interpolate between.

    Attributes:
        out_channels: the features that each fine point ends with.

    Example:
        >>> fine, coarse = torch.rand(2, 99, 3), torch.rand(2, 20, 3)
        >>> FeaturePropagation(0, 48, [32, 16])(fine, None, coarse, torch.rand(2, 48, 20)).shape
        torch.Size([2, 16, 99])
    """

    def __init__(
        self, in_channels: int, coarse_channels: int, channels: Sequence[int], *, k: int = 3
    ) -> None:
        super().__init__()
        self.in_channels = integer("in_channels", in_channels)
        self.coarse_channels = integer("coarse_channels", coarse_channels, 1)
        self.k = integer("k", k, 1)
        self.mlp = SharedMLP(self.coarse_channels + self.in_channels, channels)
        self.out_channels = self.mlp.out_channels

    def extra_repr(self) -> str:
        return f"k={self.k}"

    def forward(
        self,
        points: Tensor,
        features: Tensor | None,
        coarse_points: Tensor,
        coarse_features: Tensor,
        *,
        lengths: Tensor | None = None,
        coarse_lengths: Tensor | None = None,
    ) -> Tensor:
        """Propagates over a batch of clouds.

        Args:
            points: (B, N, 3).
            features: (B, in_channels, N), or None if there are none.
            coarse_points: (B, M, 3).
            coarse_features: (B, coarse_channels, M).
            lengths: (B,), the valid prefix of each fine cloud. Padding may hold anything, and
                stays out of the results, the gradients and the batch statistics.
            coarse_lengths: (B,), the same for the coarse clouds.

        Returns:
            (B, out_channels, N), with zeros as padding.
        """
        _check_cloud("", points, features, self.in_channels)
        _check_cloud("coarse_", coarse_points, coarse_features, self.coarse_channels)
        dist2, idx = knn(
            points, coarse_points, self.k, query_lengths=lengths, lengths=coarse_lengths
        )
        # The floors keep coincident points, and points with no neighbour, finite in both passes.
        weight = dist2.clamp(min=1e-16).rsqrt()
        weight = weight / weight.sum(2, keepdim=True).clamp(min=1e-30)
        valid = present(points, lengths)
        if self.mlp.spreads(coarse_features, valid.numel()):
            sources = _rows(coarse_features, present(coarse_points, coarse_lengths))
            idx = _into_rows(idx, coarse_points)
            spread = partial(interpolate_rows, idx=idx, weight=weight.flatten(0, 1))
            own = None if features is None else _rows(features, valid)
            rows = self.mlp.begin_spread(sources, spread, own, first=False)
            return self.mlp.finish(rows, valid).mT.contiguous()
        x = interpolate_points(coarse_features, idx, weight).mT
        if features is not None:
            x = torch.cat([x, zero_padding(features.mT, valid).to(x.dtype)], 2)
        return self.mlp(x, valid).mT.contiguous()
