"""The five operators of Connecting the Dots' `torchext`, and their Functions.

As there, the only gradient is that of the photometric loss's estimate.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from torch_pcops._ops.stereo.photometric import KINDS
from torch_pcops.compat import ext_cpu


class _WithoutGradient(Function):
    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class NNFunction(_WithoutGradient):
    @staticmethod
    def forward(ctx: Any, in0: Tensor, in1: Tensor) -> Tensor:
        return ext_cpu.nn_cpu(in0, in1)


class CrossCheckFunction(_WithoutGradient):
    @staticmethod
    def forward(ctx: Any, in0: Tensor, in1: Tensor) -> Tensor:
        return ext_cpu.crosscheck_cpu(in0, in1)


class ProjNNFunction(_WithoutGradient):
    @staticmethod
    def forward(ctx: Any, xyz0: Tensor, xyz1: Tensor, K: Tensor, patch_size: int) -> Tensor:
        return ext_cpu.proj_nn_cpu(xyz0, xyz1, K, patch_size)


class XCorrVolFunction(_WithoutGradient):
    @staticmethod
    def forward(ctx: Any, in0: Tensor, in1: Tensor, n_disps: int, block_size: int) -> Tensor:
        return ext_cpu.xcorrvol_cpu(in0, in1, n_disps, block_size)


class PhotometricLossFunction(Function):
    @staticmethod
    def forward(ctx: Any, es: Tensor, ta: Tensor, block_size: int, type: int, eps: float) -> Tensor:
        loss = ext_cpu.photometric_loss_forward(es, ta, block_size, type, eps)
        ctx.save_for_backward(es, ta)
        ctx.settings = block_size, type, eps
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        es, ta = ctx.saved_tensors
        return ext_cpu.photometric_loss_backward(es, ta, grad_out, *ctx.settings), *(None,) * 4


def _is_tracked(first: Any, second: Any) -> bool:
    """Entering a Function takes as long as a small kernel, so untracked calls go around it."""
    return torch.is_grad_enabled() and (
        getattr(first, "requires_grad", False) or getattr(second, "requires_grad", False)
    )


def nn(in0: Tensor, in1: Tensor) -> Tensor:
    """(N, 3), (M, 3) -> (N,) int64: the nearest of `in1`, or -1 if none has d² below 1e9."""
    return ext_cpu.nn_cpu(in0, in1)


def crosscheck(in0: Tensor, in1: Tensor) -> Tensor:
    """(N,), (M,) -> (N,) uint8: whether ``in1[in0[i]] == i``."""
    return ext_cpu.crosscheck_cpu(in0, in1)


def proj_nn(xyz0: Tensor, xyz1: Tensor, K: Tensor, patch_size: int) -> Tensor:
    """(B, H, W, 3) twice, (3, 3) -> (B, H, W) int64 indices into all B * H * W points, or -1."""
    return ext_cpu.proj_nn_cpu(xyz0, xyz1, K, patch_size)


def xcorrvol(in0: Tensor, in1: Tensor, n_disps: int, block_size: int) -> Tensor:
    """(C, H, W) twice -> (n_disps, H, W). :func:`torch_pcops.xcorrvol` has the gradients."""
    call = XCorrVolFunction.apply if _is_tracked(in0, in1) else ext_cpu.xcorrvol_cpu
    return call(in0, in1, n_disps, block_size)


def photometric_loss(
    es: Tensor, ta: Tensor, block_size: int, type: str = "mse", eps: float = 0.1
) -> Tensor:
    """(B, C, H, W) twice -> (B, 1, H, W). `type` may be in either case."""
    if not isinstance(type, str) or type.lower() not in KINDS:
        raise ValueError(f"type must be one of {', '.join(KINDS)}, got {type!r}")
    call = (
        PhotometricLossFunction.apply if _is_tracked(es, ta) else ext_cpu.photometric_loss_forward
    )
    return call(es, ta, block_size, KINDS.index(type.lower()), eps)
