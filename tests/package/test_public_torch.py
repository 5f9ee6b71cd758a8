"""Without PyTorch's private names, the package takes public routes to the same results."""

from pathlib import Path

import pytest

from tests.support import run_python

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def test_the_switch_takes_the_public_routes():
    code = """if True:
        import torch
        from torch_pcops._core import torch_internals as internals
        x = torch.ones(1)
        assert internals.is_deterministic is torch.are_deterministic_algorithms_enabled
        assert internals.version(x) == internals.version(x * 1) != internals.version(x + 1)
        assert internals.is_watched(torch.nn.ReLU())
    """
    finished = run_python("-c", code, PCOPS_PUBLIC_TORCH="1")
    assert finished.returncode == 0, finished.stderr


def test_a_missing_name_does_not_stop_the_import():
    code = """if True:
        import torch
        del torch._C._any_requires_grad, torch._C._AutoDispatchBelowAutograd
        import torch_pcops
        x = torch.ones(1, 1, 2, requires_grad=True)
        for gather in (torch_pcops.gather_points, torch.ops.torch_pcops.gather_points):
            gather(x, torch.tensor([[1, 1]])).sum().backward()
        assert x.grad.tolist() == [[[0, 4]]]
    """
    finished = run_python("-c", code)
    assert finished.returncode == 0, finished.stderr


def test_values_modes_tracing_and_stored_files_on_the_public_routes(device):
    files = ["suite/test_values", "suite/test_modes", "suite/test_tracing", "package/test_stored"]
    chosen = (
        "(gather_points or knn or conv3d or batch_norm or stored) and not "
        "(avx or baseline or float16 or float64 or layout or compile or nothing)"
    )
    arguments = ["-q", "-x", "-k", chosen, "-m", "cuda" if device.type == "cuda" else "not cuda"]
    paths = [TESTS / f"{file}.py" for file in files]
    finished = run_python("-m", "pytest", *arguments, *paths, PCOPS_PUBLIC_TORCH="1")
    assert finished.returncode == 0, finished.stdout[-3000:]
