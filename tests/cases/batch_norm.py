from functools import partial

import torch

from tests.cases import Case
from torch_pcops._ops.rows.batch_norm import batch_norm


def reference(feats, weight, bias, residual=None, relu=False):
    variance, mean = torch.var_mean(feats, 0, correction=0)
    out = (feats - mean) / (variance + 1e-5).sqrt() * weight + bias
    out = out if residual is None else out + residual
    return out.relu() if relu else out


def inputs(n, residual):
    shapes = {"feats": (5 * n, n), "weight": (n,), "bias": (n,)}
    shapes |= {"residual": (5 * n, n)} if residual else {}
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}


CASES = [
    Case(
        "batch_norm" + "_residual" * residual + "_relu" * relu,
        partial(batch_norm, relu=relu),
        partial(inputs, residual=residual),
        partial(reference, relu=relu),
        ("feats", "weight", "bias") + ("residual",) * residual,
        coordinates=("weight", "bias"),
        terms=200,
    )
    for residual, relu in ((False, True), (True, False), (True, True))
]
