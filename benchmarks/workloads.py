"""The inputs of the benchmarks. Each builder returns CPU tensors, the same ones on every call."""

import functools
from pathlib import Path

import numpy as np
import torch

# The folder of real scans, which their licences keep out of this repository.
scan_folder: Path | None = None

_COLUMNS = {"semantickitti": 4, "scannet": 6}


def _generated_lidar(rng: np.random.Generator) -> np.ndarray:
    """A 64-beam sweep over flat ground and a ring of walls at varying range."""
    pitch, yaw = np.meshgrid(
        np.radians(np.linspace(2, -24, 64)), np.linspace(0, 2 * np.pi, 1928), indexing="ij"
    )
    walls = rng.uniform(6, 50, 65)[(yaw * 32 / np.pi).astype(int)]
    reach = np.minimum(walls, 1.73 / np.maximum(-np.tan(pitch), 1e-3))
    reach += rng.normal(0, 0.02, reach.shape)
    return np.stack([np.cos(yaw), np.sin(yaw), np.tan(pitch)], -1) * reach[..., None]


def _generated_room(rng: np.random.Generator) -> np.ndarray:
    """Points on the faces of a room and of the boxes that furnish it."""
    n = 40_684
    sizes = np.vstack([[8, 8, 3], rng.uniform(0.4, 1.6, (15, 3))])
    corners = np.vstack([[0, 0, 0], rng.uniform(0, 6.4, (15, 3)) * [1, 1, 0]])
    box = rng.integers(0, 16, n) * (rng.random(n) < 0.4)
    unit = rng.random((n, 3))
    unit[np.arange(n), rng.integers(0, 3, n)] = rng.integers(0, 2, n)
    return corners[box] + unit * sizes[box] + rng.normal(0, 0.005, (n, 3))


def scan(name: str) -> torch.Tensor:
    """A whole scan, "semantickitti" or "scannet": (N, 3) float32, in metres and sensor order."""
    if scan_folder is None:
        generate = _generated_lidar if name == "semantickitti" else _generated_room
        return torch.from_numpy(generate(np.random.default_rng(0)).reshape(-1, 3)).float()
    rows = np.fromfile(scan_folder / f"{name}.bin", np.float32).reshape(-1, _COLUMNS[name])
    return torch.from_numpy(rows[:, :3].copy())


def clouds(name: str, batch: int, n: int, seed: int = 0) -> torch.Tensor:
    """(batch, n, 3): shuffled subsets of a scan, each turned about z, as a loader makes them."""
    rng, xyz = np.random.default_rng(seed), scan(name).numpy().astype(np.float64)
    out = []
    for _ in range(batch):
        x, y, z = xyz[rng.permutation(len(xyz))[:n]].T
        angle = rng.uniform(0, 2 * np.pi)
        c, s = np.cos(angle), np.sin(angle)
        out.append(np.stack([c * x - s * y, s * x + c * y, z], 1))
    return torch.from_numpy(np.stack(out).astype(np.float32))


@functools.cache
def voxels(name: str, batch: int, size: float, seed: int = 0) -> torch.Tensor:
    """(V, 4) int32 distinct voxels (batch, x, y, z), non-negative, in random order per cloud."""
    rng, out = np.random.default_rng(seed), []
    for b, xyz in enumerate(clouds(name, batch, len(scan(name)), seed).numpy()):
        cells = np.unique(np.floor((xyz - xyz.min(0)) / size).astype(np.int32), axis=0)
        out.append(np.insert(rng.permutation(cells), 0, b, axis=1))
    return torch.from_numpy(np.concatenate(out))


@functools.cache
def shell(resolution: int) -> torch.Tensor:
    """(V, 4) int32 voxels of a sphere's surface, the dense-surface case of 3D generation."""
    axis = (torch.arange(resolution) + 0.5 - resolution / 2) ** 2
    radius = (axis[:, None, None] + axis[None, :, None] + axis[None, None, :]).sqrt()
    cells = ((radius <= resolution / 2) & (radius >= resolution / 2 - 1.25)).nonzero()
    return torch.nn.functional.pad(cells, (1, 0)).int()


def stereo_pair(batch: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """Middlebury's motorcycle in grey, cropped: two (batch, 1, 480, 640) tensors in [0, 1]."""
    from skimage import color, data

    def crops(image: np.ndarray) -> torch.Tensor:
        grey = torch.from_numpy(color.rgb2gray(image)).float()
        return torch.stack([grey[None, b : b + 480, 8 * b : 8 * b + 640] for b in range(batch)])

    left, right, _ = data.stereo_motorcycle()
    return crops(left), crops(right)


def depth_pair(batch: int = 1) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """xyz0, xyz1 (batch, 480, 640, 3) and K: the motorcycle's depth, and itself moved by 5 mm."""
    from skimage import data

    disparity = np.nan_to_num(data.stereo_motorcycle()[2][:480, :640], nan=10.0, posinf=10.0)
    z = torch.from_numpy(0.193 * 995.0 / (disparity + 31.086)).float()
    k = torch.tensor([[995.0, 0, 311.2], [0, 995.0, 254.9], [0, 0, 1]])
    v, u = torch.meshgrid(torch.arange(480.0), torch.arange(640.0), indexing="ij")
    xyz = torch.stack([(u - k[0, 2]) * z / k[0, 0], (v - k[1, 2]) * z / k[1, 1], z], -1)
    xyz1 = xyz.expand(batch, -1, -1, -1).contiguous()
    return xyz1 + 0.005, xyz1, k


def city(size: int, max_height: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """A label map and a height field, (1, 1, size, size) int32: 32-pixel blocks, a third built."""
    rng, blocks = np.random.default_rng(seed), (size // 32, size // 32)
    built = rng.random(blocks) < 1 / 3
    labels = np.where(built, 2, rng.integers(3, 7, blocks))
    heights = np.where(built, np.minimum(rng.exponential(60, blocks) + 8, max_height - 1), 3)
    seg, height = (np.kron(a, np.ones((32, 32))).astype(np.int32) for a in (labels, heights))
    return torch.from_numpy(seg)[None, None], torch.from_numpy(height)[None, None]
