import torch

import torch_pcops
from tests.cases import Case


def group(features, idx):
    """For (B, M) indices as well as (B, M, K)."""
    b, c, n = features.shape
    padded = torch.nn.functional.pad(features, (0, 1))
    flat = torch.where(idx < 0, n, idx).long().flatten(1)
    return padded.gather(2, flat[:, None].expand(-1, c, -1)).view(b, c, *idx.shape[1:])


def interpolate(features, idx, weight):
    return (group(features, idx) * torch.where(idx < 0, 0, weight)[:, None]).sum(-1)


def inputs(n, *columns):
    return {
        "features": torch.randn(2, n // 2 + 2, n + 2, dtype=torch.float64),
        "idx": torch.randint(-1, n + 2, (2, *columns)),
    }


def weighted_inputs(n):
    weight = torch.randn(2, 2 * n, 3, dtype=torch.float64)
    return inputs(n, 2 * n, 3) | {"weight": weight}


CASES = [
    Case(
        "gather_points",
        torch_pcops.gather_points,
        lambda n: inputs(n, n + 1),
        group,
        ("features",),
        double_backward=True,
    ),
    Case(
        "group_points",
        torch_pcops.group_points,
        lambda n: inputs(n, n + 1, 5),
        group,
        ("features",),
        double_backward=True,
    ),
    Case(
        "interpolate_points",
        torch_pcops.interpolate_points,
        weighted_inputs,
        interpolate,
        ("features", "weight"),
        coordinates=("weight",),
        double_backward=True,
    ),
]
