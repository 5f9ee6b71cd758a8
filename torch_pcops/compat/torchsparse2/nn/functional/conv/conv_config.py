"""The configuration of convolutions. Only `kmap_mode` and `downsample_mode` change a result."""

import enum
from typing import Any


class Dataflow(enum.Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2
    CodedCSR = 3


class AttributeDict(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> "AttributeDict":
        return AttributeDict(self)


_default = AttributeDict(
    dataflow=Dataflow.ImplicitGEMM,
    ifsort=False,
    kmap_mode="hashmap_on_the_fly",
    downsample_mode="spconv",
    split_mask_num=1,
    split_mask_num_bwd=3,
    epsilon=0.0,
    mm_thresh=0,
    FOD_fusion=True,
)
_global: Any = None


def get_default_conv_config(conv_mode: Any = None, training: bool = False) -> AttributeDict:
    """The default itself, not a copy: clients change every layer by writing to it."""
    return _default


def get_global_conv_config() -> Any:
    return _global


def set_global_conv_config(conv_config: Any) -> None:
    global _global
    _global = conv_config


def clear_global_conv_config() -> None:
    set_global_conv_config(None)


def _modes(config: Any) -> tuple[bool, bool]:
    """Whether `config`, or else the one in force, has the hashmap mode and Minkowski's voxels."""
    config = config or _global or _default
    kmap = config.get("kmap_mode", _default["kmap_mode"])
    downsample = config.get("downsample_mode", _default["downsample_mode"])
    return _is_hashmap(kmap), _is_minkowski(downsample)


def _is_hashmap(mode: str) -> bool:
    if mode not in ("hashmap_on_the_fly", "hashmap"):
        raise ValueError(f"kmap_mode must be 'hashmap_on_the_fly' or 'hashmap', got {mode!r}")
    return mode == "hashmap"


def _is_minkowski(mode: str) -> bool:
    if mode not in ("spconv", "minkowski"):
        raise ValueError(f"downsample_mode must be 'spconv' or 'minkowski', got {mode!r}")
    return mode == "minkowski"
