"""Helpers that tests of several families share."""

import contextlib
import functools
import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_pcops

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
REALS = FLOATS[:2]
STORED = Path(__file__).with_name("stored")
RELEASES = sorted(STORED.glob("*"))


@functools.cache
def _recordings(file):
    cases = {}
    with np.load(Path(__file__).parent / "golden" / f"{file}.npz") as arrays:
        for key, array in arrays.items():
            case, name = key.split("/")
            cases.setdefault(case, {})[name] = array
    return cases


def golden_cases(file, prefix=""):
    """The names of the recorded cases in tests/golden/<file>.npz that start with `prefix`."""
    return [case for case in _recordings(file) if case.startswith(prefix)]


def golden(file, case, device="cpu"):
    """One recorded case: its arrays as tensors on `device`, its scalars as Python numbers."""
    return {
        name: torch.tensor(array, device=device) if array.ndim else array.item()
        for name, array in _recordings(file)[case].items()
    }


def assert_equal(actual, expected):
    """Same shape, type and values, wherever the two live."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_rounded(actual, exact, terms=1):
    """`actual` is the float64 `exact`, summed from `terms` terms in float32 or wider and rounded.

    The error of a sum scales with its terms rather than its result, for which the largest
    magnitude stands in.
    """
    exact = exact.detach().cpu().double()
    sums = torch.finfo(torch.promote_types(actual.dtype, torch.float32)).eps
    finite = exact[exact.isfinite()].abs()
    scale = finite.max().item() if finite.numel() else 0.0
    stored = torch.finfo(actual.dtype)
    atol = 4 * sums * terms**0.5 * scale + stored.smallest_normal * stored.eps
    torch.testing.assert_close(
        actual.detach().cpu().double(), exact, rtol=stored.eps, atol=atol, equal_nan=True
    )


@contextlib.contextmanager
def raises_fault(error, match):
    """The body holds bad values: the CPU raises at once, CUDA by `check_errors` at the latest."""
    with pytest.raises(error, match=match):
        yield
        torch_pcops.check_errors()
    # The body may have made further bad calls before the first was noticed.
    while True:
        with contextlib.suppress(error):
            return torch_pcops.check_errors()


def gpu_kind():
    """The generation whose kernels the GPU, the build and the settings allow."""
    build, capability = torch_pcops.build_info(), torch.cuda.get_device_capability()
    if capability < (8, 0) or all(x.endswith("_75") for x in build["cuda_architectures"]):
        return "turing"
    wgmma = capability == (9, 0) and "sm_90a" in build["cuda_architectures"]
    return "hopper" if wgmma and not build["cuda_baseline"] else "ampere"


def all_modules():
    """Every Python module of the package, imported."""
    found = pkgutil.walk_packages(torch_pcops.__path__, "torch_pcops.")
    return [importlib.import_module(m.name) for m in found if ".libpcops" not in m.name]


def run_python(*args, **environment):
    """A fresh interpreter that imports the same torch_pcops as this one."""
    path = [str(Path(torch_pcops.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))} | environment
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)
