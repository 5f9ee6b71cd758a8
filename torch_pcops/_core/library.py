"""Loads the native libraries, and chooses which of their kernels run."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

if torch.__version__ < "2.10.0.dev0":
    raise ImportError(
        f"torch_pcops needs PyTorch 2.10 or newer, found {torch.__version__}: "
        "run `pip install --upgrade torch`"
    )

if find_spec("torch_pcops._settings") is None:
    raise ImportError(
        f"{Path(__file__).parents[1]} is not built for this Python. If it is a source checkout, "
        "leave its folder to import the installed package, or build it with "
        "`pip install --editable .`"
    )

from torch_pcops import _settings  # which links the raw operators, and so registers them

VERSION = "0.2.0"
_ISAS = ("portable", "avx2", "avx512")


def available_isas() -> tuple[str, ...]:
    return _ISAS[: _settings.best_isa() + 1]


def set_isa(name: str) -> None:
    if name not in available_isas():
        raise ValueError(f"PCOPS_ISA must be one of {available_isas()} here, got {name!r}")
    _settings.set_isa(_ISAS.index(name))


def build_info() -> dict[str, Any]:
    """Describes this build, without initialising CUDA.

    Returns:
        A dict with ``version``, ``isa`` (the CPU instruction set in use), ``available_isas``,
        ``cuda`` (the toolkit's version, or None in a CPU-only build), ``cuda_architectures`` and
        ``cuda_baseline`` (whether GPUs are kept to the kernels that all of them can run).

    Example:
        >>> build_info()["isa"] in build_info()["available_isas"]
        True
    """
    targets, toolkit = _settings.cuda_targets(), _settings.cuda_version()
    return {
        "version": VERSION,
        "isa": _ISAS[_settings.current_isa()],
        "available_isas": available_isas(),
        "cuda": f"{toolkit // 1000}.{toolkit % 1000 // 10}" if targets else None,
        "cuda_architectures": tuple(targets.split(":")) if targets else (),
        "cuda_baseline": _settings.cuda_baseline(),
    }


set_isa(os.environ.get("PCOPS_ISA") or available_isas()[-1])
_settings.set_cuda_baseline(os.environ.get("PCOPS_CUDA_BASELINE") == "1")
