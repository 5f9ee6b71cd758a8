"""Every op against its float64 reference, on every set of kernels."""

import pytest
import torch

from tests.suite.table import (
    CASES,
    as_tuple,
    assert_same,
    each_case,
    evaluate,
    exact,
    make_inputs,
    map_tensors,
)
from tests.support import assert_equal, assert_rounded
from torch_pcops._core import kernels

SANITIZED = {torch.float32: pytest.mark.sanitizer, torch.float16: pytest.mark.sanitizer}
TYPED = [
    pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=SANITIZED.get(dtype, ()))
    for case in CASES
    for dtype in case.dtypes
]


@pytest.mark.parametrize(("case", "dtype"), TYPED)
def test_values_and_gradients(backend, case, dtype):
    for n in (3, 37):
        inputs = make_inputs(case, n, backend, dtype, grad=True)
        wanted = evaluate(case.reference, exact(inputs))
        assert_same(case, evaluate(case.function, inputs), wanted)


def of_differentiable(case, device):
    """The op as a function of its differentiable inputs alone, and those inputs."""
    inputs = make_inputs(case, 3, device, torch.float64, grad=True)

    def function(*leaves):
        return case.function(**inputs | dict(zip(case.differentiable, leaves, strict=True)))

    return function, [inputs[name] for name in case.differentiable]


@each_case(lambda case: case.differentiable)
def test_gradcheck(device, deterministic, case):
    assert torch.autograd.gradcheck(*of_differentiable(case, device), fast_mode=True)


@each_case(lambda case: case.differentiable)
def test_second_derivative_is_right_or_refused(device, deterministic, case):
    function, leaves = of_differentiable(case, device)
    if case.double_backward:
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
        return
    loss = as_tuple(function(*leaves))[0].square().sum()
    grads = torch.autograd.grad(loss, leaves, create_graph=True)
    with pytest.raises(NotImplementedError, match="derivative"):
        sum(grad.square().sum() for grad in grads).backward()


@each_case(lambda case: len(case.differentiable) > 1)
def test_each_gradient_alone(device, deterministic, case):
    inputs = make_inputs(case, 9, device, grad=True)
    names = [name for name in inputs if name in case.differentiable]
    together = evaluate(case.function, inputs)[-len(names) :]
    for name, expected in zip(names, together, strict=True):
        alone = map_tensors(torch.Tensor.detach, inputs) | {name: inputs[name]}
        assert_rounded(evaluate(case.function, alone)[-1], expected, case.terms)


def strided(x):
    return torch.stack([x, x], -1)[..., 1] if x.dim() else x


def reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@each_case()
@pytest.mark.parametrize("view", [strided, reversed_axes, misaligned])
def test_any_layout_gives_the_same_and_is_left_intact(device, deterministic, case, view):
    inputs = make_inputs(case, 16, device, grad=True)
    views = map_tensors(view, inputs)
    assert_same(case, evaluate(case.function, views), evaluate(case.function, inputs))
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            assert_equal(views[name], value)


@each_case()
def test_deterministic_mode_repeats_bit_for_bit(device, deterministic, case):
    inputs = make_inputs(case, 40, device, grad=True)
    first = evaluate(case.function, inputs)
    for _ in range(3):
        assert_equal(evaluate(case.function, inputs), first)


@each_case()
def test_any_thread_count_gives_the_same_bits(set_threads, case):
    """Chunks are forced to their smallest, since these inputs would fit in one."""
    inputs = make_inputs(case, 40, "cpu", grad=True)
    with kernels.forced("cpu.loop.threads"):
        set_threads(1)
        alone = evaluate(case.function, inputs)
        assert_same(case, alone, evaluate(case.reference, exact(inputs)))
        for threads in (2, 5):
            set_threads(threads)
            with kernels.recorded() as ran:
                assert_equal(evaluate(case.function, inputs), alone)
            assert "cpu.loop.threads" in ran


@each_case(lambda case: case.differentiable)
@pytest.mark.parametrize("place", [0, -1])
def test_an_outlier_costs_no_accuracy_wherever_it_is(device, case, place):
    """The result stays the reference's, so reordering rows changes it only by rounding."""
    inputs = make_inputs(case, 37, device)
    inputs[case.differentiable[0]].view(-1)[place] = 300
    wanted = as_tuple(case.reference(**exact(inputs)))
    assert_same(case, as_tuple(case.function(**inputs)), wanted)


def other_values(value):
    if isinstance(value, torch.Tensor):
        return [torch.zeros_like(value), value.flip(-1)]
    if isinstance(value, bool | str):
        return [not value if isinstance(value, bool) else "unknown"]
    return [value + 1, value * 0] if isinstance(value, int | float) else [value[::-1], value[:1]]


@each_case()
def test_every_argument_is_used_or_refused(case):
    inputs = make_inputs(case, 20, "cpu")
    usual = as_tuple(case.function(**inputs))

    def matters(name, value):
        try:
            results = as_tuple(case.function(**inputs | {name: value}))
        except (TypeError, ValueError, IndexError):
            return True
        return not all(map(torch.equal, results, usual))

    given = {name: value for name, value in inputs.items() if value is not None}
    assert [k for k, v in given.items() if not any(matters(k, x) for x in other_values(v))] == []
