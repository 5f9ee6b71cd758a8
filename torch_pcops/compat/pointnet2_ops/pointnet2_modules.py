"""The layers of `pointnet2_ops`, with its state-dict keys."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torch_pcops.compat.pointnet2_ops import pointnet2_utils


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """A 1×1 convolution, an optional batch norm and a ReLU for each step between the widths."""
    mlp = nn.Sequential()
    for before, after in pairwise(mlp_spec):
        norm = [nn.BatchNorm2d(after)] if bn else []
        mlp.extend([nn.Conv2d(before, after, 1, bias=not bn), *norm, nn.ReLU(inplace=True)])
    return mlp


class _PointnetSAModuleBase(nn.Module):
    """Set abstraction, for a subclass that sets `npoint`, `groupers` and `mlps`."""

    def __init__(self) -> None:
        super().__init__()
        self.npoint: int | None = None
        self.groupers: Any = None
        self.mlps: Any = None

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """(B, N, 3), (B, C, N) -> centres (B, npoint, 3), and each scale's channels at them."""
        centres = None
        if self.npoint is not None:
            idx = pointnet2_utils.furthest_point_sample(xyz, self.npoint)
            centres = pointnet2_utils.gather_operation(xyz.mT, idx).mT.contiguous()
        # `max` sends the gradient to one of several equal values, as max pooling does.
        scales = [
            mlp(grouper(xyz, centres, features)).max(3).values
            for grouper, mlp in zip(self.groupers, self.mlps, strict=True)
        ]
        return centres, torch.cat(scales, 1)


class PointnetSAModuleMSG(_PointnetSAModuleBase):
    """Set abstraction with one radius, ball size and MLP for each scale.

    The widths in `mlps` leave out the three coordinates. With `npoint` None, the whole cloud is
    one group.
    """

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[Any],
        nsamples: Sequence[Any],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            raise ValueError(
                "radii, nsamples and mlps must have one entry for each scale, got "
                f"{len(radii)}, {len(nsamples)} and {len(mlps)}"
            )
        self.npoint = npoint
        self.groupers = nn.ModuleList(
            pointnet2_utils.GroupAll(use_xyz)
            if npoint is None
            else pointnet2_utils.QueryAndGroup(radius, nsample, use_xyz)
            for radius, nsample in zip(radii, nsamples, strict=True)
        )
        self.mlps = nn.ModuleList(
            build_shared_mlp([first + (3 if use_xyz else 0), *rest], bn) for first, *rest in mlps
        )


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one scale."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Feature propagation: inverse-distance interpolation, then an MLP."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self,
        unknown: Tensor,
        known: Tensor | None,
        unknow_feats: Tensor | None,
        known_feats: Tensor,
    ) -> Tensor:
        """(B, N, 3), (B, M, 3), (B, C1, N), (B, C2, M) -> (B, mlp[-1], N).

        With `known` None, `known_feats` is (B, C2, 1) and goes to every point.
        """
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            dist, idx = pointnet2_utils.three_nn(unknown, known)
            nearness = (dist + 1e-8).reciprocal()
            weight = nearness / nearness.sum(2, keepdim=True)
            features = pointnet2_utils.three_interpolate(known_feats, idx, weight)
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], 1)
        return self.mlp(features[..., None]).squeeze(3)
