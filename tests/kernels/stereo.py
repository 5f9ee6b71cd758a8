"""The photometric losses."""

from tests.suite.table import CASES, assert_same, evaluate, exact, make_inputs


def check_photometric(device):
    for case in (case for case in CASES if case.name.startswith("photometric")):
        inputs = make_inputs(case, 20, device, grad=True)
        assert_same(case, evaluate(case.function, inputs), evaluate(case.reference, exact(inputs)))


CHECKS = {"photometric": check_photometric}
