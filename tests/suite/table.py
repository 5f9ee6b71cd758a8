"""Running a row of the table."""

import pytest
import torch

from tests.cases import all_cases
from tests.support import assert_equal, assert_rounded

CASES = all_cases()


def each_case(keep=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(keep, CASES)), ids=lambda case: case.name)


def make_inputs(case, n, device, dtype=None, grad=False):
    """The row's inputs on `device`, in `dtype` or else float32 where the op has it."""
    dtype = dtype or (torch.float32 if torch.float32 in case.dtypes else case.dtypes[0])
    inputs = case.inputs(n)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            if value.is_floating_point():
                wide = name in case.coordinates
                value = value.to(torch.promote_types(dtype, torch.float32) if wide else dtype)
            value = value if name in case.on_host else value.to(device)
            inputs[name] = value.requires_grad_(grad and name in case.differentiable)
    return inputs


def map_tensors(function, inputs):
    return {k: function(v) if isinstance(v, torch.Tensor) else v for k, v in inputs.items()}


def exact(inputs):
    """The same values as float64 leaves on the CPU."""
    return map_tensors(
        lambda x: (
            (x.double() if x.is_floating_point() else x)
            .detach()
            .cpu()
            .requires_grad_(x.requires_grad)
        ),
        inputs,
    )


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def upstream(output):
    """A fixed gradient for `output`, exact in every floating type."""
    steps = torch.arange(output.numel(), device=output.device) * 7 % 17 - 8
    return (steps / 8).to(output.dtype).view(output.shape)


def evaluate(function, inputs):
    """The outputs, followed by the gradient of each input that asks for one."""
    outputs = as_tuple(function(**inputs))
    leaves = [x for x in inputs.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    if not leaves:
        return outputs
    roots = [output for output in outputs if output.requires_grad]
    grads = torch.autograd.grad(roots, leaves, [upstream(root) for root in roots])
    return (*(output.detach() for output in outputs), *grads)


def assert_same(case, results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        if actual.is_floating_point():
            assert_rounded(actual, wanted, case.terms)
        else:
            assert_equal(actual, wanted)
