"""The convolution layer."""

import math

import torch
from torch import nn

from torch_pcops.compat.torchsparse.nn.functional import conv3d
from torch_pcops.compat.torchsparse.tensor import SparseTensor
from torch_pcops.compat.torchsparse.utils import Triple, _positive


class Conv3d(nn.Module):
    """Sparse convolution. `kernel` is (K, Cin, Cout), or (Cin, Cout) when K is 1."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Triple = 3,
        stride: Triple = 1,
        dilation: int = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = _positive("kernel_size", kernel_size)
        self.kernel_volume = math.prod(self.kernel_size)
        self.stride, self.dilation = _positive("stride", stride), dilation
        self.transposed = transposed
        shape = self.kernel_volume, in_channels, out_channels
        self.kernel = nn.Parameter(torch.empty(shape if self.kernel_volume > 1 else shape[1:]))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan = self.kernel_volume * (self.out_channels if self.transposed else self.in_channels)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -1 / math.sqrt(fan), 1 / math.sqrt(fan))

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, bias={self.bias is not None}, transposed={self.transposed}"
        )

    def forward(self, input: SparseTensor) -> SparseTensor:
        geometry = self.stride, self.dilation, self.transposed
        return conv3d(input, self.kernel, self.kernel_size, self.bias, *geometry)
