"""Stratified Transformer's fork of `pointops_cuda`, without its attention kernels."""

import re
from typing import Any

from torch_pcops.compat._shared.unserved import unserved
from torch_pcops.compat.pointops_cuda import *  # noqa: F403
from torch_pcops.compat.pointops_cuda import __all__ as __all__

_ATTENTION = re.compile(r"(attention_step[12]|dot_prod_with_idx)\w*_(for|back)ward_cuda(_v[23])?")


def __getattr__(name: str) -> Any:
    if not _ATTENTION.fullmatch(name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return unserved(f"pointops2_cuda.{name}")
