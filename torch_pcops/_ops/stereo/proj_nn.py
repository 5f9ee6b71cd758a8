"""Nearest neighbours between two depth maps, searched around each point's projection."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_pcops._core.arguments import coordinates, integer
from torch_pcops._core.operator import operator, raw

_fill_matches = raw("proj_nn")


def match_projections(
    xyz0: Tensor, xyz1: Tensor, intrinsics: Tensor, patch_size: int, legacy: bool
) -> Tensor:
    """`legacy` is described in pcops/proj_nn.h."""
    xyz0 = coordinates("xyz0", xyz0, "B", "H", "W", "3")
    xyz1 = coordinates("xyz1", xyz1, "B", "H", "W", "3")
    batch = ("B",) if isinstance(intrinsics, Tensor) and intrinsics.dim() == 3 else ()
    intrinsics = coordinates("intrinsics", intrinsics, *batch, "3", "3")
    b, h, w, _ = xyz0.shape
    idx = xyz0.new_empty(b, h, w, dtype=torch.int64)
    _fill_matches(xyz0, xyz1, intrinsics, integer("patch_size", patch_size, 1, 2**28), legacy, idx)
    return idx


@operator("proj_nn(Tensor xyz0, Tensor xyz1, Tensor intrinsics, int patch_size) -> Tensor")
def _proj_nn(xyz0: Tensor, xyz1: Tensor, intrinsics: Tensor, patch_size: int) -> Tensor:
    return match_projections(xyz0, xyz1, intrinsics, patch_size, False)


@_proj_nn.gradient
class ProjNNFunction(Function):
    """:func:`proj_nn` as ``apply(xyz0, xyz1, intrinsics, patch_size)``."""

    @staticmethod
    def forward(
        ctx: Any, xyz0: Tensor, xyz1: Tensor, intrinsics: Tensor, patch_size: int
    ) -> Tensor:
        idx = _proj_nn(xyz0, xyz1, intrinsics, patch_size)
        ctx.mark_non_differentiable(idx)
        return idx

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * 4


def proj_nn(xyz0: Tensor, xyz1: Tensor, intrinsics: Tensor, patch_size: int) -> Tensor:
    """Matches each point of one depth map to the nearest in a patch of another.

    A point of `xyz0` is projected and rounded to the nearest pixel; the patch around that pixel is
    searched in `xyz1`. Ties go to the lowest index, and a point with a NaN or infinite coordinate
    is never a match.

    Args:
        xyz0: (B, H, W, 3) points, in the frame of the camera that saw `xyz1`. Half types are
            widened to float32.
        xyz1: the same shape and type.
        intrinsics: (3, 3), or (B, 3, 3) for one camera per image, of the same type.
        patch_size: the patch's side k. It spans ``-(k // 2)`` to ``(k - 1) // 2``.

    Returns:
        (B, H, W) int64: ``y * W + x`` within each image of `xyz1`. It is -1 where the point is not
        in front of the camera, as with a zero, NaN or infinite depth, or the patch has no match.

    Example:
        >>> xyz1 = torch.tensor([[[[0.0, 0, 1], [1, 0, 1], [2, 0, 1]]]])
        >>> proj_nn(xyz1 + torch.tensor([0.9, 0, 0]), xyz1, torch.eye(3), 1)
        tensor([[[ 1,  2, -1]]])
    """
    return _proj_nn(xyz0, xyz1, intrinsics, patch_size)
