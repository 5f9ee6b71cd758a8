"""Scattering rows, and the sort behind it."""

import itertools

import torch

from tests.cases.reduce_rows import scattered
from tests.rows.test_reduce import compare
from tests.support import FLOATS, assert_equal
from torch_pcops import interpolate_rows
from torch_pcops._ops.rows.reduce import interpolate_unordered, reduce_scattered


def check_scattering(device):
    shapes = [(1, 1, 1, 1), (2, 700, 40, 3), (1, 5000, 1500, 9)]
    for dtype, reduce, (depth, width, rows, channels) in itertools.product(
        FLOATS, ("sum", "mean", "max"), shapes
    ):
        feats = torch.randint(-4, 5, (width, channels)).to(device, dtype).requires_grad_()
        table = torch.randint(-1, rows, (depth, width), device=device)
        compare(reduce_scattered, scattered, 64, feats=feats, table=table, rows=rows, reduce=reduce)


def check_any_order(device):
    check_scattering(device)
    feats = torch.ones(90, 8, device=device, requires_grad=True)
    table = torch.randint(-1, 90, (700, 3), device=device)
    weights, grad = (torch.randint(-4, 5, (700, n), device=device).float() for n in (3, 8))
    outputs = (f(feats, table, weights) for f in (interpolate_unordered, interpolate_rows))
    assert_equal(*(torch.autograd.grad(out, feats, grad) for out in outputs))


CHECKS = {"scatter_rows": check_any_order, "invert_index": check_scattering}
