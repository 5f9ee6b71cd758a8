import torch

from tests.cases import Case
from torch_pcops import sparse


def reference(points, voxel_size, bounds, max_points, max_voxels):
    """The plain loop, with cells computed in the points' type."""
    low, high = torch.tensor(bounds, dtype=points.dtype).view(2, -1)
    size = torch.tensor(voxel_size, dtype=points.dtype)
    cells = ((points[:, : len(low)] - low) / size).floor()
    inside = ((cells >= 0) & (cells < ((high - low) / size + 0.5).floor())).all(1)
    voxels, inverse = {}, [-1] * len(points)
    for i, cell in zip(inside.nonzero()[:, 0].tolist(), cells[inside].tolist(), strict=True):
        if tuple(cell) in voxels or len(voxels) < max_voxels:
            inverse[i], members = voxels.setdefault(tuple(cell), (len(voxels), []))
            members.append(i)
    rows = [(members + [-1] * max_points)[:max_points] for _, members in voxels.values()]
    table = torch.tensor(rows, dtype=torch.int64).view(-1, max_points)
    return (
        torch.cat([points, points.new_zeros(1, points.shape[1])])[table],
        torch.tensor(list(voxels)).view(-1, len(low)).int(),
        (table >= 0).sum(1).int(),
        torch.tensor(inverse, dtype=torch.int64),
    )


def inputs(n):
    """Points away from the faces of the voxels, also once rounded to half precision."""
    points = torch.randint(-1, 3, (6 * n, 4)) + torch.rand(6 * n, 4, dtype=torch.float64) * 0.6
    return {
        "points": (points + 0.2) / 2,
        "voxel_size": 0.5,
        "bounds": (0.0, -0.5, -0.5, 1.5, 1.5, 1.0),
        "max_points": 3,
        "max_voxels": n,
    }


def function(points, voxel_size, bounds, max_points, max_voxels):
    arguments = points, voxel_size, bounds, max_points, max_voxels
    return sparse.hard_voxelize(*arguments, return_inverse=True)


CASES = [
    Case(
        "hard_voxelize",
        function,
        inputs,
        reference,
        ("points",),
        double_backward=True,
        static_shape=False,
    )
]
