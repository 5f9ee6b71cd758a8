"""Convolution and its settings."""

from torch_pcops.compat.torchsparse2.nn.functional.conv import conv_config, conv_mode
from torch_pcops.compat.torchsparse2.nn.functional.conv.conv import (
    build_kernel_map,
    conv3d,
    spdownsample,
    spupsample_generative,
    transpose_kernel_map,
)
from torch_pcops.compat.torchsparse2.nn.functional.conv.conv_config import Dataflow
from torch_pcops.compat.torchsparse2.nn.functional.conv.conv_mode import (
    ConvMode,
    get_conv_mode,
    get_downsample_mode,
    get_kmap_mode,
    set_conv_mode,
    set_downsample_mode,
    set_kmap_mode,
)

__all__ = [
    "ConvMode",
    "Dataflow",
    "build_kernel_map",
    "conv3d",
    "conv_config",
    "conv_mode",
    "get_conv_mode",
    "get_downsample_mode",
    "get_kmap_mode",
    "set_conv_mode",
    "set_downsample_mode",
    "set_kmap_mode",
    "spdownsample",
    "spupsample_generative",
    "transpose_kernel_map",
]
