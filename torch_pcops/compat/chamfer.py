"""The `chamfer` extension of GRNet, PoinTr and Point-MAE."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant
from torch_pcops._core.operator import operator, raw
from torch_pcops._ops.neighbors import distance_gradients
from torch_pcops.compat._shared.pointnet2 import cloud, widened

_fill_matches = raw("chamfer_ext_forward")


@operator("legacy_chamfer(Tensor xyz1, Tensor xyz2) -> (Tensor, Tensor, Tensor, Tensor)")
def _matches(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, ...]:
    xyz1, xyz2 = widened(xyz1, xyz2)
    (b, n, _), m, new = xyz1.shape, xyz2.shape[1], xyz1.new_empty
    matches = new(b, n), new(b, m), new(b, n, dtype=torch.int32), new(b, m, dtype=torch.int32)
    _fill_matches(xyz1, xyz2, *matches)
    return matches


def forward(xyz1: Tensor, xyz2: Tensor) -> list[Tensor]:
    """(B, N, 3), (B, M, 3) -> dist1 (B, N), dist2 (B, M), idx1, idx2.

    Each point's squared distance to the other cloud, and the int32 index of its nearest point
    there. Both are 0 if that cloud is empty.
    """
    return list(_matches(cloud("xyz1", xyz1), cloud("xyz2", xyz2)))


def _pulls(side: int, query: Tensor, points: Tensor, idx: Tensor, grad: Tensor) -> tuple:
    idx, grad = constant(f"idx{side}", idx, "B", "N"), constant(f"grad_dist{side}", grad, "B", "N")
    if not points.shape[1]:
        idx = idx.new_full(idx.shape, -1)
    return distance_gradients(query, points, idx[:, :, None], grad[:, :, None], (True, True))


def backward(
    xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor, grad_dist1: Tensor, grad_dist2: Tensor
) -> list[Tensor]:
    """The gradients of both clouds, from those of :func:`forward`'s distances."""
    xyz1, xyz2 = cloud("xyz1", xyz1), cloud("xyz2", xyz2)
    grad1, grad2 = _pulls(1, xyz1, xyz2, idx1, grad_dist1)
    more2, more1 = _pulls(2, xyz2, xyz1, idx2, grad_dist2)
    return [grad1.add_(more1), grad2.add_(more2)]
