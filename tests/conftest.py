"""The devices and sets of kernels that tests run on."""

import contextlib
import os

import pytest
import torch

import torch_pcops
from torch_pcops import _settings
from torch_pcops._core import library


def pytest_configure():
    """Parallel workers divide the cores among them."""
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("huge"):
            item.add_marker(pytest.mark.xdist_group("huge"))  # one at a time
    if not has_supported_gpu():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a supported GPU and a CUDA build"))


def has_supported_gpu():
    built = torch_pcops.build_info()["cuda"] and torch.version.cuda
    return built and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.cuda)


@contextlib.contextmanager
def forced(kernels):
    """Runs the body on one set of kernels, and fails if it leaves a GPU fault unraised."""
    before = torch_pcops.build_info()
    if kernels in library.available_isas():
        library.set_isa(kernels)
    _settings.set_cuda_baseline(kernels == "cuda-baseline" or before["cuda_baseline"])
    try:
        yield torch.device("cuda", 0) if kernels.startswith("cuda") else torch.device("cpu")
    finally:
        library.set_isa(before["isa"])
        _settings.set_cuda_baseline(before["cuda_baseline"])
    torch_pcops.check_errors()


@pytest.fixture(params=[*library.available_isas(), on_gpu("cuda"), on_gpu("cuda-baseline")])
def backend(request):
    """The device, once for each set of kernels. For tests of what a kernel computes."""
    with forced(request.param) as device:
        yield device


@pytest.fixture(params=["cpu", on_gpu("cuda")])
def device(request):
    """Each device once, on its best kernels. For tests of everything above the kernels."""
    with forced(request.param) as device:
        yield device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def set_threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
