"""The photometric losses and the correlation volume."""

from functools import partial

from tests.suite.table import CASES, assert_same, evaluate, exact, make_inputs


def check(op, device):
    for case in (case for case in CASES if case.name.startswith(op)):
        inputs = make_inputs(case, 20, device, grad=True)
        assert_same(case, evaluate(case.function, inputs), evaluate(case.reference, exact(inputs)))


CHECKS = {op: partial(check, op) for op in ("photometric", "xcorrvol")}
