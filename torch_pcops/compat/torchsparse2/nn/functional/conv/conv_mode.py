"""Settings that the original keeps, but that its layers never read: see `conv_config`."""

import enum
from typing import Any

from torch_pcops.compat.torchsparse2.nn.functional.conv.conv_config import (
    _is_hashmap,
    _is_minkowski,
)


class ConvMode(enum.Enum):
    mode0 = 0
    mode1 = 1
    mode2 = 2


_kept: dict[str, Any] = {"kmap": "hashmap_on_the_fly", "down": "spconv", "conv": ConvMode.mode0}


def get_kmap_mode() -> str:
    return _kept["kmap"]


def set_kmap_mode(kmap_mode: str) -> None:
    _is_hashmap(kmap_mode)
    _kept["kmap"] = kmap_mode


def get_downsample_mode() -> str:
    return _kept["down"]


def set_downsample_mode(downsample_mode: str) -> None:
    _is_minkowski(downsample_mode)
    _kept["down"] = downsample_mode


def get_conv_mode() -> ConvMode:
    return _kept["conv"]


def set_conv_mode(conv_mode: ConvMode | int) -> None:
    _kept["conv"] = ConvMode(conv_mode)
