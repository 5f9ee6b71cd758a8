"""Whatever an op is given, it answers as its reference does or raises a clear error."""

import contextlib
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import torch_pcops
from tests.suite.table import assert_same, each_case, evaluate, exact, make_inputs
from tests.support import FLOATS

CLEAR = (TypeError, ValueError, IndexError, torch.OutOfMemoryError)
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool, torch.complex64]
INTEGERS = [-1, -2, 0, 1, 1000, 2**31 - 1, -(2**31)]

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def tensor_names(inputs):
    return [name for name, value in inputs.items() if isinstance(value, torch.Tensor)]


@st.composite
def with_odd_values(draw, x):
    if x.numel() == 0 or x.dtype == torch.bool:
        return x
    if x.is_floating_point():
        values = [math.nan, math.inf, -math.inf]
    else:
        limits = torch.iinfo(x.dtype)
        values = [v for v in (*INTEGERS, limits.max, limits.min) if limits.min <= v <= limits.max]
    flat = x.flatten().clone()
    flat[draw(st.integers(0, x.numel() - 1)) :: draw(st.sampled_from([1, 7, 10**6]))] = draw(
        st.sampled_from(values)
    )
    return flat.view(x.shape)


@st.composite
def with_odd_form(draw, x):
    """`x` with another rank, size, type, device or layout."""
    forms = [lambda: x[None], lambda: x.to(draw(st.sampled_from(DTYPES))), lambda: x.to("meta")]
    forms += [x.cpu]
    if x.dim() and x.numel():
        axis = draw(st.integers(0, x.dim() - 1))
        forms += [
            lambda: x.select(axis, 0),
            lambda: x.narrow(axis, 0, 0),
            lambda: x.narrow(axis, 0, x.shape[axis] - 1),
            lambda: torch.cat([x, x], axis),
            lambda: x.narrow(axis, 0, 1).expand_as(x),
            lambda: x.contiguous().as_strided(x.shape, [int(size > 1) for size in x.shape]),
        ]
    return draw(st.sampled_from(forms))()


def odd_parameters(value):
    if isinstance(value, bool):
        return st.booleans()
    if isinstance(value, int):
        return st.sampled_from([-(2**63), -1, 0, 1, 2, 50, 2**40, 2**70, 1.5, None, "3"])
    if isinstance(value, float):
        return st.sampled_from([-1.0, 0.0, math.nan, math.inf, None, "3"])
    return st.sampled_from([None, "?", -1, (), (-1, -1), (2**40, 2**40)])


# How a RuntimeError shows that it is PyTorch's refusal of memory, or a raw operator's own error.
CLEAR_TEXTS = ["can't allocate memory", "size calculation overflowed"]
CLEAR_TEXTS += [f"[{kind.__name__}]" for kind in CLEAR]


def attempt(function, *args):
    """The call's result, or None if it raised a clear error, by `check_errors` at the latest."""
    try:
        result = function(*args)
        torch_pcops.check_errors()
        return result
    except (*CLEAR, RuntimeError) as error:
        if not (isinstance(error, CLEAR) or any(text in str(error) for text in CLEAR_TEXTS)):
            raise
    # A case may make several bad calls, and each is reported once.
    while True:
        with contextlib.suppress(*CLEAR):
            return torch_pcops.check_errors()


@each_case()
@settings(seeded, max_examples=80)
@given(data=st.data())
def test_public_function(device, case, data):
    torch.manual_seed(0)
    good = make_inputs(case, 6, device)
    name = data.draw(st.sampled_from(list(good)))
    value, poisoned = good[name], False
    if not isinstance(value, torch.Tensor):
        odd = data.draw(odd_parameters(value))
    elif data.draw(st.booleans()):
        odd, poisoned = data.draw(with_odd_values(value)), value.is_floating_point()
    else:
        odd = data.draw(with_odd_form(value))
    inputs = good | {name: odd}

    results = attempt(evaluate, case.function, inputs)
    if results is not None and not results[0].is_meta:
        assert_answers_as_reference(case, inputs, results, name if poisoned else None)
    assert_same(case, evaluate(case.function, good), evaluate(case.reference, exact(good)))


def assert_answers_as_reference(case, inputs, results, poisoned):
    expected = evaluate(case.reference, exact(inputs))
    if not poisoned:
        assert_same(case, results, expected)
        return
    if "conv" in case.name and inputs[poisoned].dim() == 3:
        # As in a dense convolution, a weight may meet the zero of a missing voxel, in its channel.
        spread = results[0].cpu().isnan() & ~inputs[poisoned].cpu().isfinite().all((0, 1))
        expected = [expected[0].masked_fill(spread, math.nan)]
    # Two orders of summation need not agree on whether a non-finite result is NaN or infinite.
    assert_same(
        case,
        *([x.nan_to_num(math.nan, math.nan, math.nan) for x in xs] for xs in (results, expected)),
    )


@each_case()
def test_errors_name_the_argument(device, case):
    inputs = make_inputs(case, 6, device)
    for name in tensor_names(inputs):
        value = inputs[name]
        for bad in (value.tolist(), value[None, None, None], value.to(torch.complex64)):
            with pytest.raises((TypeError, ValueError), match=name):
                case.function(**inputs | {name: bad})


class RawCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_pcops_raw" and any(map(torch.is_tensor, args)):
            self.calls.append((op, args))
        if op.namespace == "torch_pcops":  # stay in force within the operator
            with self:
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)
        return op(*args, **(kwargs or {}))


@each_case()
@settings(seeded, max_examples=80)
@given(data=st.data())
def test_raw_operators(device, case, data):
    torch.manual_seed(0)
    good = make_inputs(case, 6, device, grad=True)
    with RawCalls() as recorder:
        before = evaluate(case.function, good)
    op, args = data.draw(st.sampled_from(recorder.calls))
    args = [x.detach().clone() if torch.is_tensor(x) else x for x in args]
    at = data.draw(st.integers(0, len(args) - 1))
    if torch.is_tensor(args[at]):
        aliases = st.sampled_from([x for x in args if torch.is_tensor(x)])
        args[at] = data.draw(with_odd_values(args[at]) | with_odd_form(args[at]) | aliases)
    elif type(args[at]) is int:
        args[at] = data.draw(st.sampled_from([*INTEGERS, 2**62, -(2**63)]))
    attempt(op, *args)
    assert_same(case, evaluate(case.function, good), before)
