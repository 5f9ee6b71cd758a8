"""Keeps pickles opening that name a class or function by a file that has since moved."""

import importlib
import sys
from types import ModuleType
from typing import Any

_OPS = """_chamfer _crosscheck _extrude _faults _gather _library _neighbors _photometric _proj_nn
    _sampling _sparse_conv _xcorrvol"""
# Each former module, and those that have its public names now, as suffixes of "torch_pcops".
_MOVED = {
    **{old: [""] for old in _OPS.split()},
    "compat._buffers": [".compat._shared.buffers"],
    "compat._finder": [".compat"],
    "compat._voxels": [".compat._shared.voxels", ".compat._shared.pair_conv"],
}


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # Tools that walk sys.modules probe for private names, which must import nothing.
        for home in () if name.startswith("_") else _MOVED[self.__name__.partition(".")[2]]:
            if hasattr(module := importlib.import_module(f"torch_pcops{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


sys.modules.update({f"torch_pcops.{old}": _Forwarder(f"torch_pcops.{old}") for old in _MOVED})
