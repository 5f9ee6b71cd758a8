"""`mmcv._ext` for 3D detection, under the Python of mmcv-lite.

mmcv asks for every name of its extension on import. Those that are not here exist all the same, and
raise NotImplementedError when called.
"""

from typing import Any

from torch_pcops._core.library import build_info
from torch_pcops.compat._shared.unserved import unserved
from torch_pcops.compat.mmcv_ext._boxes import *  # noqa: F403
from torch_pcops.compat.mmcv_ext._focal_loss import *  # noqa: F403
from torch_pcops.compat.mmcv_ext._points import *  # noqa: F403
from torch_pcops.compat.mmcv_ext._voxels import *  # noqa: F403


def get_compiler_version() -> str:
    return "torch_pcops"


def get_compiling_cuda_version() -> str:
    return str(build_info()["cuda"] or "not available")


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return unserved(f"mmcv._ext.{name}")
