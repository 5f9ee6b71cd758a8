"""Keeps pickles opening that name a class or function by a file that has since moved."""

import importlib
import sys
from types import ModuleType
from typing import Any

# Each former module, and one that has its public names now.
_MOVED = {
    **dict.fromkeys(
        [
            "_chamfer", "_crosscheck", "_extrude", "_faults", "_gather", "_library", "_neighbors",
            "_photometric", "_proj_nn", "_sampling", "_sparse_conv", "_xcorrvol",
        ],
        "torch_pcops",
    ),
    "compat._buffers": "torch_pcops.compat._shared.buffers",
    "compat._finder": "torch_pcops.compat",
    "compat._voxels": "torch_pcops.compat._shared.voxels",
}  # fmt: skip


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # Tools that walk sys.modules probe for private names, which must import nothing.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__.partition(".")[2]]), name)


sys.modules.update({f"torch_pcops.{old}": _Forwarder(f"torch_pcops.{old}") for old in _MOVED})
