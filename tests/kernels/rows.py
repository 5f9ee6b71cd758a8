"""Scattering rows, and the sort behind it."""

import itertools

import torch

from tests.cases.reduce_rows import scattered
from tests.rows.test_reduce import compare
from tests.support import FLOATS
from torch_pcops._ops.rows.reduce import reduce_scattered


def check_scattering(device):
    shapes = [(1, 1, 1, 1), (2, 700, 40, 3), (1, 5000, 1500, 9)]
    for dtype, reduce, (depth, width, rows, channels) in itertools.product(
        FLOATS, ("sum", "mean", "max"), shapes
    ):
        feats = torch.randint(-4, 5, (width, channels)).to(device, dtype).requires_grad_()
        table = torch.randint(-1, rows, (depth, width), device=device)
        compare(reduce_scattered, scattered, 64, feats=feats, table=table, rows=rows, reduce=reduce)


CHECKS = {"scatter_rows": check_scattering, "invert_index": check_scattering}
