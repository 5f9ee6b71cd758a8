"""The layers that wrap a dense layer or a function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_pcops._core.arguments import tensor
from torch_pcops._ops.rows.reduce import reduce_gathered, reduce_scattered
from torch_pcops.compat._shared.norms import normalize, synchronize_as
from torch_pcops.compat.torchsparse.nn import functional
from torch_pcops.compat.torchsparse.nn.functional import _clouds
from torch_pcops.compat.torchsparse.nn.modules.bev import (
    ToBEVConvolution,
    ToBEVHeightCompression,
    ToBEVReduction,
    ToDenseBEVConvolution,
)
from torch_pcops.compat.torchsparse.nn.modules.conv import Conv3d
from torch_pcops.compat.torchsparse.tensor import SparseTensor

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "LeakyReLU",
    "ReLU",
    "SparseCrop",
    "ToBEVConvolution",
    "ToBEVHeightCompression",
    "ToBEVReduction",
    "ToDenseBEVConvolution",
]


class ReLU(nn.ReLU):
    def forward(self, input: Any) -> Any:
        return input._derived(super().forward(input.feats))


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Any) -> Any:
        return input._derived(super().forward(input.feats))


def _channels(input: SparseTensor, count: int) -> Tensor:
    if tensor("feats", input.feats, "N", "C").shape[1] != count:
        raise ValueError(f"feats must have {count} channels, got {input.feats.shape[1]}")
    return input.feats


class BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        return input._derived(normalize(self, input.feats))


class SyncBatchNorm(nn.SyncBatchNorm):
    """What ``convert_sync_batchnorm`` makes of a :class:`BatchNorm`."""

    def forward(self, input: Any) -> Any:
        return input._derived(super().forward(input.feats))


synchronize_as(BatchNorm, SyncBatchNorm)


class GroupNorm(nn.GroupNorm):
    """Normalises each cloud on its own."""

    def forward(self, input: Any) -> Any:
        batch, clouds = _clouds(input)
        feats, groups = _channels(input, self.num_channels), self.num_groups

        def cloud_mean(values: Tensor) -> Tensor:
            means = reduce_scattered(values.mean(2), batch[None], clouds, reduce="mean")
            return reduce_gathered(means, batch[None])[:, :, None]

        wide = feats.to(torch.promote_types(feats.dtype, torch.float32)).unflatten(1, (groups, -1))
        centred = wide - cloud_mean(wide)
        normal = (centred * (cloud_mean(centred.square()) + self.eps).rsqrt()).flatten(1)
        if self.affine:
            normal = torch.addcmul(self.bias, normal, self.weight)
        return input._derived(normal.to(feats.dtype))


class GlobalAvgPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_max_pool(input)


class SparseCrop(nn.Module):
    """Keeps the voxels with ``coords_min <= (x, y, z) < coords_max``."""

    def __init__(
        self, coords_min: Sequence[int] | None = None, coords_max: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: SparseTensor) -> SparseTensor:
        return functional.spcrop(input, self.coords_min, self.coords_max)
