"""NaN and infinity have one outcome on every set of kernels, and stay within their own cloud."""

import pytest
import torch

from tests.conftest import forced
from tests.suite.table import as_tuple, each_case, evaluate, make_inputs, map_tensors
from tests.support import assert_rounded

each_value = pytest.mark.parametrize("value", [torch.nan, torch.inf], ids=str)


def spoiled(inputs, value):
    """For each floating tensor, the inputs with one element of its first row replaced."""
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim() and x.numel():
            bad = x.detach().clone(memory_format=torch.contiguous_format)
            bad.view(-1)[bad[0].numel() // 2] = value
            yield name, inputs | {name: bad.requires_grad_(x.requires_grad)}


@each_case()
@each_value
def test_the_outcome_is_that_of_the_portable_kernels(backend, case, value):
    for name, inputs in spoiled(make_inputs(case, 9, "cpu", grad=True), value):
        # A GPU multiplies a convolution's weights by the zeros of missing neighbours too.
        if backend.type == "cuda" and "conv" in case.name and name in ("weight", "kernel"):
            continue
        moved = map_tensors(lambda x: x.to(backend), inputs)
        results = as_tuple(case.function(**moved | {k: inputs[k] for k in case.on_host}))
        with forced("portable"):
            expected = as_tuple(case.function(**inputs))
        for found, wanted in zip(results, expected, strict=True):
            finite = wanted.isfinite()
            assert torch.equal(found.isfinite().cpu(), finite), name
            if wanted.is_floating_point():
                assert_rounded(found.cpu()[finite], wanted[finite], case.terms)
            else:
                assert torch.equal(found.cpu(), wanted), name


def is_batched(case):
    tensors = [x for x in case.inputs(9).values() if isinstance(x, torch.Tensor)]
    return any(x.dim() >= 3 for x in tensors) and {x.shape[:1] for x in tensors} in ({(2,)}, {(3,)})


@each_case(is_batched)
@each_value
def test_other_clouds_are_untouched(device, case, value):
    inputs = make_inputs(case, 9, device, grad=True)
    clean = evaluate(case.function, inputs)
    for _, bad in spoiled(inputs, value):
        for found, wanted in zip(evaluate(case.function, bad), clean, strict=True):
            if wanted.dim() and wanted.is_floating_point():
                assert_rounded(found[1:], wanted[1:], case.terms)
            elif wanted.dim():
                assert torch.equal(found[1:], wanted[1:])
