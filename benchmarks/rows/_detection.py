"""A lidar detector's inputs, made from the street scan: the same CPU tensors on every call."""

import functools

import numpy as np
import torch

from benchmarks import workloads

# Voxel size, bounds, points in a voxel, and voxels: KITTI's usual settings.
GRIDS = {
    "pillars": ((0.16, 0.16, 4.0), (0, -39.68, -3, 69.12, 39.68, 1), 32, 40_000),
    "voxels": ((0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1), 5, 40_000),
}
# Car, pedestrian and cyclist: SECOND's anchor sizes, and the height of their centres.
_CLASSES = np.array([[3.9, 1.6, 1.56, -1.0], [0.8, 0.6, 1.73, 0.265], [1.76, 0.6, 1.73, 0.265]])


def sweep() -> torch.Tensor:
    """(N, 4): the scan in sensor order, with a fourth column for the intensity."""
    return torch.nn.functional.pad(workloads.scan("semantickitti"), (0, 1), value=0.5)


def front(n: int | None = None) -> torch.Tensor:
    """(n, 3) shuffled points within KITTI's detection range; by default all of them."""
    xyz, bounds = workloads.scan("semantickitti").numpy(), np.array(GRIDS["voxels"][1])
    xyz = xyz[((xyz >= bounds[:3]) & (xyz < bounds[3:])).all(1)]
    return torch.from_numpy(np.random.default_rng(0).permutation(xyz)[:n])


def anchors() -> torch.Tensor:
    """(211200, 7): SECOND's anchors, at 200 x 176 places with three classes and two headings."""
    places = np.linspace(-40, 40, 200), np.linspace(0, 70.4, 176), range(3), [0, 1.57]
    y, x, kind, yaw = (grid.ravel() for grid in np.meshgrid(*places, indexing="ij"))
    return torch.from_numpy(np.c_[x, y, _CLASSES[kind, 3], _CLASSES[kind, :3], yaw]).float()


@functools.cache
def truths(n: int = 40, seed: int = 0) -> torch.Tensor:
    """(n, 7) made-up objects, 70% cars, each on a point of `front` in a 2 m cell of its own."""
    rng, xyz = np.random.default_rng(seed), front().numpy()
    _, first = np.unique(np.floor(xyz[:, :2] / 2), axis=0, return_index=True)
    sizes = _CLASSES[rng.choice(3, n, p=[0.7, 0.2, 0.1]), :3] * rng.uniform(0.85, 1.15, (n, 3))
    centres = xyz[np.resize(rng.permutation(first), n)]
    return torch.from_numpy(np.c_[centres, sizes, rng.uniform(-np.pi, np.pi, n)]).float()


def jitter(boxes: torch.Tensor, seed: int = 0) -> torch.Tensor:
    """A detector's guesses at `boxes`: off by 10% of the size, 8% in size and 0.1 in heading."""
    noise, out = np.random.default_rng(seed).standard_normal(boxes.shape), boxes.double().numpy()
    out[:, :3] += 0.1 * noise[:, :3] * out[:, 3:6]
    out[:, 3:6] *= np.exp(0.08 * noise[:, 3:6])
    out[:, 6] += 0.1 * noise[:, 6]
    return torch.from_numpy(out).float()


def proposals(n: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """(n, 7) boxes and distinct scores: 80% crowd the 40 `truths`, 20% lie on 400 other spots."""
    rng = np.random.default_rng(seed)
    crowd = rng.random(n) < 0.8
    source = np.where(crowd, rng.integers(0, 40, n), rng.integers(40, 440, n))
    boxes = jitter(torch.cat([truths(), truths(400, 1)])[torch.from_numpy(source)], seed + 1)
    ranks = np.argsort(np.argsort(rng.random(n) + 0.5 * crowd))
    return boxes, torch.from_numpy((ranks + 1) / (n + 1)).float()
