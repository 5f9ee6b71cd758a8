"""The layers. Those that do not look at coordinates are the ones of 1.4."""

import math
from typing import Any

from torch import nn

from torch_pcops.compat.torchsparse.nn import modules as _older
from torch_pcops.compat.torchsparse.utils import Triple, make_ntuple
from torch_pcops.compat.torchsparse2.nn import functional
from torch_pcops.compat.torchsparse2.nn.functional.conv import conv3d

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LeakyReLU",
    "ReLU",
    "SiLU",
    "SparseCrop",
    "ToBEVConvolution",
    "ToBEVHeightCompression",
    "ToBEVReduction",
    "ToDenseBEVConvolution",
]

ReLU, LeakyReLU = _older.ReLU, _older.LeakyReLU
BatchNorm, GroupNorm = _older.BatchNorm, _older.GroupNorm
GlobalAvgPool, GlobalMaxPool = _older.GlobalAvgPool, _older.GlobalMaxPool


class Conv3d(_older.Conv3d):
    """Sparse convolution. `kernel` is (K, Cin, Cout), or (Cin, Cout) for one voxel at stride 1."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Triple = 3,
        stride: Triple = 1,
        padding: Triple = 0,
        dilation: int = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, bias, transposed)
        if generative and not transposed:
            raise ValueError("generative=True needs transposed=True")
        if self.kernel_volume == 1 and math.prod(self.stride) > 1:
            self.kernel = nn.Parameter(self.kernel.detach()[None])
        axes = zip(self.kernel_size, self.stride, make_ntuple(padding, 3), strict=True)
        self.padding = tuple(k // 2 if k % 2 and s == 1 else given for k, s, given in axes)
        self.generative, self._config = generative, config

    def extra_repr(self) -> str:
        generative = ", generative=True" * self.generative
        return f"{super().extra_repr()}, padding={self.padding}{generative}"

    def forward(self, input: Any) -> Any:
        window = self.stride, self.padding, self.dilation
        modes = self._config, self.transposed, self.generative
        return conv3d(input, self.kernel, self.kernel_size, self.bias, *window, *modes)


class SiLU(nn.SiLU):
    def forward(self, input: Any) -> Any:
        return input._derived(super().forward(input.feats))


class InstanceNorm(nn.InstanceNorm1d):
    """As in the original, it takes each voxel for a channel, and so normalises that row."""

    def forward(self, input: Any) -> Any:
        return input._derived(super().forward(input.feats))


class SparseCrop(_older.SparseCrop):
    def forward(self, input: Any) -> Any:
        return functional.spcrop(input, self.coords_min, self.coords_max)


class _FromAbove(nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"torchsparse.nn.{type(self).__name__} is not served for 2.1, where the original "
            "takes the batch index for an axis: use SparseTensor.dense()"
        )


class ToBEVConvolution(_FromAbove):
    pass


class ToBEVHeightCompression(_FromAbove):
    pass


class ToBEVReduction(_FromAbove):
    pass


class ToDenseBEVConvolution(_FromAbove):
    pass
