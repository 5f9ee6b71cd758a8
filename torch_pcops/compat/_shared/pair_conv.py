"""Convolution from lists of pairs into the caller's buffers, as torchsparse 1.1 to 1.4 have it."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant, tensor
from torch_pcops.sparse import _engine
from torch_pcops.sparse._engine import KernelMap, map_from_pairs, weight_gradient


def _buffer(name: str, value: Any, like: Tensor, *shape: int) -> Tensor:
    """`value` outside autograd, if it can take a result of this shape."""
    if not isinstance(value, Tensor) or value.dtype != like.dtype:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a {like.dtype} tensor, got {got}")
    if value.shape != shape or value.device != like.device or not value.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, of shape {shape} and on {like.device}, got shape "
            f"{tuple(value.shape)} with strides {value.stride()} on {value.device}"
        )
    return value.detach() if value.requires_grad else value


def _operands(
    in_feat: Tensor, out_feat: Tensor, kernel: Tensor, pairs: Tensor, counts: Tensor, swap: bool
) -> tuple[Tensor, Tensor, KernelMap]:
    in_feat = constant("in_feat", in_feat, "rows", "Cin")
    kernel = constant("kernel", kernel, "K", "Cin", "Cout")
    if kernel.dtype != in_feat.dtype:
        raise TypeError(f"kernel must be {in_feat.dtype} like in_feat, got {kernel.dtype}")
    if tensor("neighbor_offset", counts, "K").is_meta:
        raise ValueError("neighbor_offset must hold values, got a meta tensor")
    rows = in_feat.shape[0], tensor("out_feat", out_feat, "rows", "Cout").shape[0]
    sizes = rows[::-1] if swap else rows
    return in_feat, kernel, map_from_pairs(in_feat, kernel, pairs, counts, sizes, swap)


def convolve_into(
    in_feat: Tensor,
    out_feat: Tensor,
    kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    transpose: bool,
) -> None:
    """Overwrites `out_feat` with :func:`torch_pcops.sparse_conv`."""
    feats, kernel, pairs = _operands(
        in_feat, out_feat, kernel, neighbor_map, neighbor_offset, transpose
    )
    out = _buffer("out_feat", out_feat, feats, pairs.rows_out, kernel.shape[2])
    _engine.convolve_into(out, feats, kernel, pairs, False)


def convolve_onto(
    in_feat: Tensor,
    out_feat: Tensor,
    kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    transpose: bool,
) -> None:
    """Adds :func:`torch_pcops.sparse_conv` to `out_feat`."""
    feats, kernel, pairs = _operands(
        in_feat, out_feat, kernel, neighbor_map, neighbor_offset, transpose
    )
    out = _buffer("out_feat", out_feat, feats, pairs.rows_out, kernel.shape[2])
    _engine.convolve_into(result := torch.empty_like(out), feats, kernel, pairs, False)
    out.add_(result)


def convolve_backward(
    in_feat: Tensor,
    grad_in_feat: Tensor,
    grad_out_feat: Tensor,
    kernel: Tensor,
    grad_kernel: Tensor,
    neighbor_map: Tensor,
    neighbor_offset: Tensor,
    transpose: bool,
) -> None:
    """Overwrites `grad_in_feat` and `grad_kernel`."""
    grad = constant("grad_out_feat", grad_out_feat, "rows", "Cout").contiguous()
    feats, kernel, pairs = _operands(
        in_feat, grad, kernel, neighbor_map, neighbor_offset, transpose
    )
    _buffer("grad_out_feat", grad, feats, pairs.rows_out, kernel.shape[2])
    of_feats = _buffer("grad_in_feat", grad_in_feat, feats, *feats.shape)
    of_kernel = _buffer("grad_kernel", grad_kernel, feats, *kernel.shape)
    _engine.convolve_into(of_feats, grad, kernel, pairs.transposed(), True)
    of_kernel.copy_(weight_gradient(feats, grad, pairs, kernel.dtype))
