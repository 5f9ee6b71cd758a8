"""Calls, and calls that fail, leave nothing behind: no Python object, heap or GPU memory."""

import contextlib
import ctypes
import gc
import sys
import weakref

import pytest
import torch

from tests.suite.table import CASES, each_case, evaluate, make_inputs

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint) for name in _FIELDS.split())


@pytest.fixture(autouse=True)
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def in_use():
    """Python's blocks, the heap's bytes modulo 2^32, and the GPU's bytes."""
    gc.collect()
    sys._clear_type_cache()  # it fills with attribute names over thousands of calls
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Mallinfo
    return torch.tensor(
        [sys.getallocatedblocks(), mallinfo().uordblks, torch.cuda.memory_allocated()]
    )


def assert_leaks_nothing(call, count):
    """A leak grows in every round, by a block or by malloc's smallest chunk; a cache does not."""
    marks = [in_use()]
    for _ in range(4):
        for _ in range(count // 4):
            call()
        marks.append(in_use())
    blocks, heap, gpu = (torch.stack(marks).diff(dim=0).amin(0) / (count // 4)).tolist()
    assert blocks < 0.5 and heap < 16 and gpu <= 0


@each_case()
@pytest.mark.slow
def test_repeated_calls(device, case):
    inputs = make_inputs(case, 3, device, grad=True)
    first = next(name for name, value in inputs.items() if torch.is_tensor(value))
    bad = inputs | {first: inputs[first].detach().to(torch.complex64)}

    def call():
        evaluate(case.function, inputs)
        with contextlib.suppress(TypeError, ValueError):
            case.function(**bad)

    # The heap of a new CUDA process takes more calls to settle.
    assert_leaks_nothing(call, 4000 if device.type == "cuda" else 400)


@pytest.mark.slow
def test_a_hundred_thousand_calls(device):
    case = next(case for case in CASES if case.name == "knn")
    inputs = make_inputs(case, 3, device, grad=True)
    assert_leaks_nothing(lambda: case.function(**inputs), 100_000)


@each_case()
def test_a_call_keeps_no_tensor_alive(device, case):
    gc.disable()  # a reference cycle would hold GPU memory until the next collection
    try:
        inputs = make_inputs(case, 9, device, grad=True)
        # The engine's GPU thread lets go of a graph only some time after backward has returned.
        with torch.autograd.set_multithreading_enabled(False):
            tensors = [*inputs.values(), *evaluate(case.function, inputs)]
        storages = [weakref.ref(x.untyped_storage()) for x in tensors if torch.is_tensor(x)]
        del inputs, tensors
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
