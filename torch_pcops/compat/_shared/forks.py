"""What the forks of the chamfer and kNN extensions add: results in the caller's buffers."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import constant, tensor
from torch_pcops.compat._shared.pointnet2 import nearest


def checked_buffer(name: str, value: Any, like: Tensor) -> Tensor:
    """`value` outside autograd, if it has the shape, type and device of the result `like`."""
    if not isinstance(value, Tensor) or value.dtype != like.dtype:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a {like.dtype} tensor, got {got}")
    if (value.shape, value.device) != (like.shape, like.device):
        raise ValueError(
            f"{name} must have shape {tuple(like.shape)} on {like.device}, "
            f"got {tuple(value.shape)} on {value.device}"
        )
    return value.detach()


def deliver(names: str, buffers: Any, results: Any, add: bool = False) -> None:
    """Writes each result to its buffer, once all have been checked."""
    checked = list(map(checked_buffer, names.split(), buffers, results))
    for buffer, result in zip(checked, results, strict=True):
        buffer.add_(result) if add else buffer.copy_(result)


def knn_from_one(ref: Tensor, query: Tensor, idx: Tensor) -> None:
    """Fills `idx` (B, k, M) with 1 + the nearest of `ref` (B, D, N) to `query` (B, D, M)."""
    ref, query = constant("ref", ref, "B", "D", "N"), constant("query", query, "B", "D", "M")
    k = tensor("idx", idx, "B", "k", "M").shape[1]
    if k > ref.shape[2]:
        raise ValueError(
            f"idx must not ask for more than the {ref.shape[2]} points of ref, got {k}"
        )
    found = nearest(query.mT, ref.mT, k, False, True, True)[1]
    torch.add(found, 1, out=checked_buffer("idx", idx, found))
