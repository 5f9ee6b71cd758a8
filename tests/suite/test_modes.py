"""Every op under autocast, inference mode, checkpointing and function transforms."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.suite.table import as_tuple, assert_same, each_case, evaluate, make_inputs
from tests.support import assert_equal

each_differentiable_case = each_case(lambda case: case.differentiable)


@each_case()
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_autocast_keeps_indices_and_narrows_only_convolutions(device, case, half, training):
    inputs = make_inputs(case, 9, device, grad=training)

    def autocast(**inputs):
        with torch.autocast(device.type, half):
            return case.function(**inputs)

    results, expected = evaluate(autocast, inputs), evaluate(case.function, inputs)
    if results[0].dtype == expected[0].dtype:
        assert_same(case, results, expected)
        return
    assert "conv" in case.name and results[0].dtype == half
    for actual, wanted in zip(results, expected, strict=True):
        # Each operand and the result were rounded to half precision once.
        assert (actual.double() - wanted).norm() <= 2 * torch.finfo(
            half
        ).eps * wanted.double().norm()


@each_case()
def test_inference_mode(device, case):
    with torch.inference_mode():
        inputs = make_inputs(case, 9, device)
        results = evaluate(case.function, inputs)
    assert_same(case, results, evaluate(case.function, inputs))


@each_differentiable_case
def test_activation_checkpointing(device, case):
    inputs = make_inputs(case, 9, device, grad=True)

    def recomputed(**inputs):
        return checkpoint(case.function, **inputs, use_reentrant=False)

    assert_same(case, evaluate(recomputed, inputs), evaluate(case.function, inputs))


@each_differentiable_case
def test_transforms_are_refused_by_name(device, case):
    inputs, name = make_inputs(case, 5, device), case.differentiable[0]
    x = inputs[name]

    def function(x):
        return as_tuple(case.function(**inputs | {name: x}))[0]

    def dual():
        with forward_ad.dual_level():
            return function(forward_ad.make_dual(x, torch.ones_like(x)))

    for transform in (
        dual,
        lambda: torch.vmap(function)(torch.stack([x, x])),
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.func.grad(lambda x: function(x).sum())(x),
    ):
        with pytest.raises(NotImplementedError, match="does not support forward-mode"):
            transform()


@each_differentiable_case
def test_expanded_upstream_gradient(device, deterministic, case):
    inputs = make_inputs(case, 9, device, grad=True)
    leaves = [inputs[name] for name in case.differentiable]
    output = as_tuple(case.function(**inputs))[0]
    expanded = output.new_ones(()).expand_as(output)
    grads = torch.autograd.grad(output, leaves, expanded, retain_graph=True, allow_unused=True)
    dense = torch.autograd.grad(output, leaves, expanded.contiguous(), allow_unused=True)
    assert_equal(grads, dense)
