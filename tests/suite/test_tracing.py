"""Every op under every tracer, opcheck and meta tensors."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from tests.suite.table import (
    CASES,
    as_tuple,
    assert_same,
    each_case,
    evaluate,
    make_inputs,
    map_tensors,
)

pytestmark = pytest.mark.slow
each_static_case = each_case(lambda case: case.static_shape)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each_case()
def test_compiles_whole_with_dynamic_shapes(device, case):
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (7, 12):
        inputs = make_inputs(case, n, device, grad=True)
        assert_same(case, evaluate(compiled, inputs), evaluate(case.function, inputs))


def test_all_compile_together_with_inductor(device):
    cases = [case for case in CASES if case.static_shape]
    inputs = [make_inputs(case, 7, device, grad=True) for case in cases]
    flat = {f"{i} {name}": value for i, each in enumerate(inputs) for name, value in each.items()}

    def everything(**flat):
        calls = ({name: flat[f"{i} {name}"] for name in each} for i, each in enumerate(inputs))
        return [x for c, kwargs in zip(cases, calls) for x in as_tuple(c.function(**kwargs))]  # noqa: B905

    results = evaluate(torch.compile(everything, fullgraph=True), flat)
    torch.testing.assert_close(results, evaluate(everything, flat), rtol=1e-4, atol=1e-4)


class Wrapped(torch.nn.Module):
    def __init__(self, function, constants):
        super().__init__()
        self.function, self.constants = function, constants

    def forward(self, **tensors):
        return as_tuple(self.function(**tensors, **self.constants))


def export(case, inputs):
    tensors = {k: v for k, v in inputs.items() if isinstance(v, torch.Tensor)}
    constants = {k: v for k, v in inputs.items() if k not in tensors}
    return torch.export.export(Wrapped(case.function, constants), (), tensors), tensors


@each_case()
def test_exported_program_is_saved_loaded_and_differentiated(device, case):
    inputs = make_inputs(case, 7, device, grad=True)
    program, tensors = export(case, inputs)
    assert "torch_pcops_raw" not in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_same(case, evaluate(loaded, tensors), evaluate(case.function, inputs))


def positional(case, device):
    """The op as a function of its tensors alone, and two different sets of those."""
    first, second = (make_inputs(case, 7, device) for _ in range(2))
    names = [name for name, value in first.items() if isinstance(value, torch.Tensor)]
    for name in names:  # the values of indices can decide the sizes of the others
        if not first[name].is_floating_point() and not case.static_shape:
            second[name] = first[name]
        if second[name].shape != first[name].shape:
            second = map_tensors(lambda x: x * 0.5 if x.is_floating_point() else x, first)
            break

    def function(*tensors):
        return as_tuple(case.function(**first | dict(zip(names, tensors, strict=True))))

    return function, *(tuple(inputs[name] for name in names) for inputs in (first, second))


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "make_fx_pre_dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "jit": lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False),
}


@each_static_case
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore")
def test_a_trace_gives_the_eager_result_on_new_input(device, case, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript tracer")
    function, first, second = positional(case, device)
    traced = TRACERS[tracer](function, first)
    assert "torch_pcops_raw" not in str(traced.graph)
    assert_same(case, traced(*second), function(*second))


class Positional(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


@each_case()
@pytest.mark.filterwarnings("ignore")
def test_the_torchscript_exporter_refuses_onnx(case):
    function, inputs, _ = positional(case, "cpu")
    with pytest.raises(Exception, match=r"torch_pcops::|exported to ONNX"):
        torch.onnx.export(Positional(function), inputs, io.BytesIO(), dynamo=False)


class Watched(torch.Tensor):
    """Any subclass makes an op go through the dispatcher, as tracing does."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_pcops":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


@each_case()
def test_opcheck(device, case):
    inputs = map_tensors(lambda x: x.as_subclass(Watched), make_inputs(case, 5, device, grad=True))
    with Recorder() as recorder:
        case.function(**inputs)
    assert recorder.calls

    def plain(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.as_subclass(torch.Tensor).detach().requires_grad_(x.requires_grad)

    for op, args in recorder.calls.items():
        torch.library.opcheck(op, tuple(map(plain, args)))


@each_static_case
def test_meta_tensors_give_the_shapes(case):
    results = evaluate(case.function, make_inputs(case, 7, "meta", grad=True))
    expected = evaluate(case.function, make_inputs(case, 7, "cpu", grad=True))
    assert all(result.is_meta for result in results)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
