"""Connecting the Dots' compiled `ext_cpu`. Like it, these functions record nothing for autograd.

They run wherever their tensors are, so `ext_cuda` is the same functions under its own names.
"""

import ctypes

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant, integer, number, tensor
from torch_pcops._core.operator import operator
from torch_pcops._ops.neighbors import nearest_neighbor
from torch_pcops._ops.stereo.crosscheck import crosscheck
from torch_pcops._ops.stereo.photometric import KINDS, photometric_gradients, photometric_loss
from torch_pcops._ops.stereo.proj_nn import match_projections
from torch_pcops._ops.stereo.xcorrvol import xcorrvol


def nn_cpu(in0: Tensor, in1: Tensor) -> Tensor:
    """(N, 3), (M, 3) -> (N,) int64: the nearest of `in1`, or -1 if none has d² below 1e9."""
    query, points = constant("in0", in0, "N", "3"), constant("in1", in1, "M", "3")
    dist2, idx = nearest_neighbor(query[None], points[None])
    return idx.masked_fill_(dist2 >= 1e9, -1)[0]


def crosscheck_cpu(in0: Tensor, in1: Tensor) -> Tensor:
    """(N,), (M,) -> (N,) uint8: whether ``in1[in0[i]] == i``."""
    return crosscheck(tensor("in0", in0, "N"), tensor("in1", in1, "M")).view(torch.uint8)


@operator("legacy_proj_nn(Tensor xyz0, Tensor xyz1, Tensor K, int patch_size) -> Tensor")
def _proj_nn(xyz0: Tensor, xyz1: Tensor, K: Tensor, patch_size: int) -> Tensor:
    return match_projections(xyz0, xyz1, K, patch_size, True)


def proj_nn_cpu(xyz0: Tensor, xyz1: Tensor, K: Tensor, patch_size: int) -> Tensor:
    """(B, H, W, 3) twice, (3, 3) -> (B, H, W) int64 indices into all B * H * W points, or -1."""
    if isinstance(K, Tensor) and K.shape == (1, 3, 3):
        K = K[0]
    return _proj_nn(xyz0, xyz1, tensor("K", K, "3", "3"), patch_size)


def xcorrvol_cpu(in0: Tensor, in1: Tensor, n_disps: int, block_size: int) -> Tensor:
    """(C, H, W) twice -> (n_disps, H, W)."""
    dims = "C", "H", "W"
    return xcorrvol(constant("in0", in0, *dims), constant("in1", in1, *dims), n_disps, block_size)


def _loss_arguments(
    es: Tensor, ta: Tensor, block_size: int, type: int, eps: float
) -> tuple[Tensor, Tensor, int, str, float]:
    dims = "B", "C", "H", "W"
    es, ta = constant("es", es, *dims), constant("ta", ta, *dims)
    kind = KINDS[integer("type", type, 0, len(KINDS) - 1)]
    if not kind.startswith("census"):
        eps = 1.0  # unused, so the original took any
    elif es.dtype == torch.float64:
        eps = ctypes.c_float(number("eps", eps)).value
    return es, ta, block_size, kind, eps


def photometric_loss_forward(
    es: Tensor, ta: Tensor, block_size: int, type: int, eps: float
) -> Tensor:
    """(B, C, H, W) twice -> (B, 1, H, W). `type` 0 to 3 is mse, sad, census_mse, census_sad."""
    return photometric_loss(*_loss_arguments(es, ta, block_size, type, eps))


def photometric_loss_backward(
    es: Tensor, ta: Tensor, grad_out: Tensor, block_size: int, type: int, eps: float
) -> Tensor:
    """The gradient of `es`."""
    upstream = constant("grad_out", grad_out, "B", "1", "H", "W")
    arguments = _loss_arguments(es, ta, block_size, type, eps)
    return photometric_gradients(upstream, *arguments, True, False)[0]
