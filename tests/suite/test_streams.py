"""Every op on side streams, in CUDA graphs and on a second GPU."""

import pytest
import torch

from tests.suite.table import assert_same, each_case, evaluate, make_inputs, map_tensors

pytestmark = pytest.mark.cuda
each_static_case = each_case(lambda case: case.static_shape)


def tensors_on_gpu(inputs):
    return {k: v for k, v in inputs.items() if isinstance(v, torch.Tensor) and v.is_cuda}


def blank_copy(inputs):
    """Inputs whose GPU tensors are still to be filled, and a function that fills them."""
    blank = inputs | map_tensors(
        lambda x: torch.zeros_like(x).requires_grad_(x.requires_grad), tensors_on_gpu(inputs)
    )

    @torch.no_grad()
    def fill():
        for name, value in tensors_on_gpu(inputs).items():
            blank[name].copy_(value)

    return blank, fill


@each_case()
def test_side_stream(case):
    inputs = make_inputs(case, 20, "cuda", grad=True)
    late, fill = blank_copy(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read the zeros
        fill()
        results = evaluate(case.function, late)
    torch.cuda.synchronize()
    assert_same(case, results, evaluate(case.function, inputs))


@each_static_case
def test_graph_replays_on_new_values(case):
    inputs = make_inputs(case, 20, "cuda", grad=True)
    static, fill = blank_copy(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = evaluate(case.function, static)
    fill()
    for _ in range(2):
        graph.replay()
        assert_same(case, results, evaluate(case.function, inputs))


@each_static_case
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_hidden_synchronisation(case):
    inputs = make_inputs(case, 20, "cuda", grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert evaluate(case.function, inputs)[0].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_case()
@pytest.mark.skipif("torch.cuda.device_count() < 2", reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current(case):
    inputs = make_inputs(case, 20, "cuda:1", grad=True)
    results = evaluate(case.function, inputs)
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert_same(case, results, evaluate(case.function, inputs))
