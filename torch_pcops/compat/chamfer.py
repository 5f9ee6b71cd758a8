"""The `chamfer` extension of GRNet, PoinTr and Point-MAE, and the one of AtlasNet and
ChamferDistancePytorch, which fills buffers. The number of
arguments tells them apart.
"""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.neighbors import distance_gradients
from torch_pcops.compat._shared.forks import deliver
from torch_pcops.compat._shared.pointnet2 import nearest, widened

_fill_matches = raw("chamfer_ext_forward")


@operator("legacy_chamfer(Tensor xyz1, Tensor xyz2) -> (Tensor, Tensor, Tensor, Tensor)")
def _matches(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, ...]:
    xyz1, xyz2 = widened(xyz1, xyz2)
    (b, n, _), m, new = xyz1.shape, xyz2.shape[1], xyz1.new_empty
    matches = new(b, n), new(b, m), new(b, n, dtype=torch.int32), new(b, m, dtype=torch.int32)
    _fill_matches(xyz1, xyz2, *matches)
    return matches


def _clouds(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor]:
    clouds = constant("xyz1", xyz1, "B", "N", "D"), constant("xyz2", xyz2, "B", "M", "D")
    if xyz1.shape[2] != xyz2.shape[2]:
        shapes = f"{tuple(xyz1.shape)} and {tuple(xyz2.shape)}"
        raise ValueError(f"xyz1 and xyz2 must have the same last dimension, got shapes {shapes}")
    for name, cloud in zip(("xyz1", "xyz2"), clouds, strict=True):
        if not cloud.is_floating_point():
            raise TypeError(f"{name} must be of a floating type, got {cloud.dtype}")
    return clouds


def forward(xyz1: Tensor, xyz2: Tensor, *buffers: Tensor) -> Any:
    """(B, N, D), (B, M, D) -> dist1 (B, N), dist2 (B, M), idx1, idx2.

    Each point's squared distance to the other cloud, and the int32 index of its nearest point
    there. In three dimensions, both are 0 if that cloud is empty. Given four `buffers`, it fills
    those and returns 1.
    """
    if len(buffers) not in (0, 4):
        raise TypeError(f"forward takes 2 tensors, or 6 with its buffers, got {2 + len(buffers)}")
    xyz1, xyz2 = _clouds(xyz1, xyz2)
    if xyz1.shape[2] == 3:
        results = list(_matches(xyz1, xyz2))
    else:
        sides = (
            nearest(xyz1, xyz2, 1, False, False, False),
            nearest(xyz2, xyz1, 1, False, False, False),
        )
        results = [side[part].squeeze(2) for part in range(2) for side in sides]
    if not buffers:
        return results
    deliver("dist1 dist2 idx1 idx2", buffers, results)
    return 1


def _pulls(side: int, query: Tensor, points: Tensor, idx: Tensor, grad: Tensor) -> tuple:
    idx, grad = constant(f"idx{side}", idx, "B", "N"), constant(f"grad_dist{side}", grad, "B", "N")
    if not points.shape[1]:
        idx = idx.new_full(idx.shape, -1)
    return distance_gradients(query, points, idx[:, :, None], grad[:, :, None], (True, True))


def backward(
    xyz1: Tensor,
    xyz2: Tensor,
    idx1: Tensor,
    idx2: Tensor,
    grad_dist1: Tensor,
    grad_dist2: Tensor,
    *more: Tensor,
) -> Any:
    """The gradients of both clouds, from those of :func:`forward`'s distances.

    As ``backward(xyz1, xyz2, grad_xyz1, grad_xyz2, grad_dist1, grad_dist2, idx1, idx2)``, it adds
    them to those two buffers and returns 1.
    """
    if len(more) == 2:
        grads = backward(xyz1, xyz2, more[0], more[1], grad_dist1, grad_dist2)
        deliver("grad_xyz1 grad_xyz2", (idx1, idx2), grads, add=True)
        return 1
    if more:
        raise TypeError(f"backward takes 6 tensors, or 8 with its buffers, got {6 + len(more)}")
    xyz1, xyz2 = _clouds(xyz1, xyz2)
    grad1, grad2 = _pulls(1, xyz1, xyz2, idx1, grad_dist1)
    more2, more1 = _pulls(2, xyz2, xyz1, idx2, grad_dist2)
    return [grad1.add_(more1), grad2.add_(more2)]
