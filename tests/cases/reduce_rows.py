from functools import partial

import torch

from tests.cases import Case
from torch_pcops._core.arguments import tensor
from torch_pcops._ops.rows.reduce import reduce_gathered, reduce_scattered
from torch_pcops.sparse import KernelMap
from torch_pcops.sparse._pool import pool_windows


def reduced(terms, targets, rows, reduce):
    """Row i reduces the `terms` whose target is i; a target of -1 is dropped."""
    index = (targets.long() + 1)[:, None].expand_as(terms)
    zeros = terms.new_zeros(rows + 1, terms.shape[1])
    if reduce != "max":
        return zeros.scatter_reduce(0, index, terms, reduce, include_self=False)[1:]
    # The whole gradient goes to the first of equal maxima.
    best = zeros.scatter_reduce(0, index, terms.detach(), "amax", include_self=False)
    wins = (terms == best.gather(0, index)) | terms.isnan()
    places = torch.arange(len(terms))[:, None].where(wins, len(terms))
    first = torch.full(zeros.shape, len(terms)).scatter_reduce(0, index, places, "amin")
    return torch.cat([terms, zeros[:1]]).gather(0, first)[1:]


def weighted(terms, weights):
    return terms if weights is None else terms * weights.reshape(-1, 1)


def gathered(feats, table, weights=None, reduce="sum"):
    targets = torch.arange(table.shape[1]).where(table >= 0, -1).flatten()
    terms = weighted(feats[table.flatten().long()], weights)
    return reduced(terms, targets, table.shape[1], reduce)


def scattered(feats, table, rows, weights=None, reduce="sum"):
    return reduced(weighted(feats.repeat(len(table), 1), weights), table.flatten(), rows, reduce)


def inputs(n, scatter, reduce):
    width, named = 3 * n + 1, 2 * n
    table = torch.randint(-named // 2, named, (3, width)).clamp(min=-1)
    feats = torch.randn(width if scatter else named, n, dtype=torch.float64)
    return (
        {"feats": feats, "table": table}
        | ({"rows": named} if scatter else {})
        | ({"weights": torch.randn(3, width, dtype=torch.float64)} if reduce == "sum" else {})
    )


def pooled(feats, table, reduce):
    return pool_windows(feats, KernelMap(table, tensor("feats", feats, "N", "C").shape[0]), reduce)


def window_inputs(n):
    table = torch.stack([torch.randperm(3 * n)[: 2 * n + 1] - n for _ in range(5)]).clamp(min=-1)
    return {"feats": torch.randn(2 * n, n, dtype=torch.float64), "table": table.int()}


CASES = [
    Case(
        f"{function.__name__}_{reduce}",
        partial(function, reduce=reduce),
        partial(inputs, scatter=function is reduce_scattered, reduce=reduce),
        partial(reference, reduce=reduce),
        ("feats", "weights") if reduce == "sum" else ("feats",),
        coordinates=("weights",),
        double_backward=True,
    )
    for function, reference in ((reduce_gathered, gathered), (reduce_scattered, scattered))
    for reduce in ("sum", "mean", "max")
]
CASES += [
    Case(
        f"pool_windows_{reduce}",
        partial(pooled, reduce=reduce),
        window_inputs,
        partial(gathered, reduce=reduce),
        ("feats",),
        double_backward=True,
    )
    for reduce in ("mean", "max")
]
