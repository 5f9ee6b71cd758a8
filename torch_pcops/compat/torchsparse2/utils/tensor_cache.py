"""The maps and levels that sparse tensors share."""

import enum
from typing import Any


class TensorCacheMode(enum.Enum):
    SEPARATE_TENSOR_CACHE = 0
    GLOBAL_TENSOR_CACHE = 1


class TensorCache:
    """`cmaps` has each stride's coordinates and range, and `kmaps` the layers' maps."""

    def __init__(self) -> None:
        self.cmaps: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self.kmaps: dict[tuple[Any, ...], Any] = {}
        self.hashmaps: dict[tuple[int, ...], Any] = {}


_mode = TensorCacheMode.SEPARATE_TENSOR_CACHE
_global_cache: TensorCache | None = None


def get_tensor_cache_mode() -> TensorCacheMode:
    return _mode


def set_tensor_cache_mode(mode: TensorCacheMode) -> None:
    """In the global mode all new tensors share one cache, until it is cleared."""
    global _mode
    if not isinstance(mode, TensorCacheMode):
        raise TypeError(f"mode must be a TensorCacheMode, got {mode!r}")
    _mode = mode


def get_global_tensor_cache() -> TensorCache | None:
    return _global_cache


def set_global_tensor_cache(tensor_cache: TensorCache | None) -> None:
    global _global_cache
    _global_cache = tensor_cache


def clear_global_tensor_cache() -> None:
    set_global_tensor_cache(None)


def _cache_for_new_tensor() -> TensorCache:
    if _mode is TensorCacheMode.SEPARATE_TENSOR_CACHE:
        return TensorCache()
    set_global_tensor_cache(cache := _global_cache or TensorCache())
    return cache
