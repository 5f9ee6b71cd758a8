"""From a noisy point cloud to a cleaned height field."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_pcops import extrude, nearest_neighbor, nn, sparse

VOXEL = 0.03
TRAIN_STEPS = 60

# The box that is extruded, in the camera's frame: its corner at the lower left front, in metres,
# and its cells along x, z and upwards.
CORNER, CELL, CELLS = (-1.6, 0.6, 2.0), 0.04, (84, 76, 48)


def coverage(cloud: Tensor, samples: Tensor) -> float:
    """The distance from the cloud's most neglected point to a sample."""
    return nearest_neighbor(cloud[None], samples[None])[0].max().sqrt().item()


def _network(channels: int) -> torch.nn.Sequential:
    def block(inputs: int, dilation: int) -> list[torch.nn.Module]:
        convolution = nn.SparseConv3d(inputs, 16, dilation=dilation)
        return [convolution, nn.SparseBatchNorm(16), nn.SparseReLU()]

    return torch.nn.Sequential(
        *block(channels, 1), *block(16, 2), *block(16, 1), nn.SparseConv3d(16, 1, 1, bias=True)
    )


def flag_wrong(
    points: Tensor,
    cues: Tensor,
    wrong: Tensor,
    train: Tensor,
    progress: Callable[[int, int], None],
) -> Tensor:
    """Learns `wrong` where `train` holds, from shape and (P, C) cues; predicts it everywhere."""
    cues = F.pad((cues - cues.mean(0)) / cues.std(0), (0, 1), value=1.0)
    network = _network(cues.shape[1]).to(points.device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    voxels, inverse = sparse.voxelize(points[train], cues[train], VOXEL)
    for step in range(TRAIN_STEPS):
        logits = network(voxels).feats[inverse, 0]
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits, wrong[train].float()).backward()
        optimizer.step()
        progress(step + 1, TRAIN_STEPS)
    with torch.no_grad():
        voxels, inverse = sparse.voxelize(points, cues, VOXEL)
        return network.eval()(voxels).feats[inverse, 0] > 0


def to_volume(points: Tensor) -> Tensor:
    """Extrudes each cell of the ground up to its highest point: (depth, width, levels) bool."""
    width, depth, levels = CELLS
    offsets = (points - points.new_tensor(CORNER)) * points.new_tensor([1, -1, 1])
    x, up, z = (offsets / CELL).floor().long().unbind(1)
    inside = (x >= 0) & (x < width) & (z >= 0) & (z < depth)
    heights = torch.full((depth * width,), -1, device=points.device)
    heights.scatter_reduce_(0, (z * width + x)[inside], up[inside], "amax")
    heights = heights.view(1, 1, depth, width)
    return extrude(torch.ones_like(heights, dtype=torch.bool), heights, levels)[0]


def overlap(a: Tensor, b: Tensor) -> float:
    return ((a & b).sum() / (a | b).sum()).item()
