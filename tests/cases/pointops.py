"""The functions of pointops whose sizes do not depend on the data."""

import itertools

import torch

from tests.cases import Case
from tests.compat import references
from tests.support import REALS
from torch_pcops.compat import pointops
from torch_pcops.compat._shared import packed


def lattice(n):
    return torch.randint(-4, 5, (n, 3)).double() / 4


def sample(xyz, ptr, sample_ptr):
    return packed.sample(xyz, ptr, sample_ptr, 7, None, False)


def sample_inputs(n):
    ptr, sample_ptr = torch.tensor([[0, 2, 2 * n], [0, 3, 7]])
    return {"xyz": lattice(2 * n), "ptr": ptr, "sample_ptr": sample_ptr}


def sample_reference(xyz, ptr, sample_ptr):
    rows = []
    for (first, end), count in zip(
        itertools.pairwise(ptr), sample_ptr.diff().tolist(), strict=True
    ):
        cloud = xyz[None, first:end]
        own = references.sample(cloud, count, 1024, False)[0] + first
        rows.append(own if end > first else torch.full_like(own, -1))
    return torch.cat(rows).int()


def grouping_inputs(n):
    return {
        "idx": torch.randint(-1, n, (n + 1, 4), dtype=torch.int32),
        "feat": torch.randn(n, 5, dtype=torch.float64),
        "xyz": lattice(n),
        "new_xyz": lattice(n + 1),
    }


def grouping(idx, feat, xyz, new_xyz):
    return pointops.grouping(idx, feat, xyz, new_xyz, with_xyz=True)


def grouping_reference(idx, feat, xyz, new_xyz):
    grouped = torch.cat([xyz[idx] - new_xyz[:, None], feat[idx]], 2)
    return grouped.masked_fill(idx[..., None] < 0, 0)


CASES = [
    Case("legacy_packed_sample", sample, sample_inputs, sample_reference, dtypes=tuple(REALS)),
    Case(
        "pointops_grouping",
        grouping,
        grouping_inputs,
        grouping_reference,
        ("feat", "xyz", "new_xyz"),
        dtypes=tuple(REALS),
        double_backward=True,
    ),
]
