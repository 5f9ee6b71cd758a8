"""The packed batches of the benchmarks, as CPU tensors."""

import itertools

import numpy as np
import torch
from torch import Tensor

from benchmarks import workloads


def packed(name: str) -> tuple[Tensor, Tensor]:
    """(P, 3) shuffled clouds end to end, and their `ptr`: 4 "large" streets or 32 "small" rooms."""
    if name == "large":
        source, sizes = "semantickitti", [120_000, 20_000, 75_000, 45_000]
    else:
        source, sizes = "scannet", (4 * np.random.default_rng(0).integers(125, 1001, 32)).tolist()
    batch = workloads.clouds(source, len(sizes), max(sizes))
    points = torch.cat([cloud[:n] for cloud, n in zip(batch, sizes, strict=True)])
    return points, torch.tensor([0, *itertools.accumulate(sizes)])


def quarter(name: str) -> tuple[Tensor, Tensor]:
    """The first quarter of each cloud of `packed`, and so a random one."""
    points, ptr = packed(name)
    parts = [cloud[: len(cloud) // 4] for cloud in points.split(ptr.diff().tolist())]
    return torch.cat(parts), ptr // 4


def million() -> Tensor:
    """(1000000, 3): ten turned copies of the street in one cloud."""
    return workloads.clouds("semantickitti", 10, 100_000).reshape(-1, 3)
