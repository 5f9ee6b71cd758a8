"""Helpers for writing layers."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torch_pcops._core.arguments import integer
from torch_pcops.compat.torchsparse.tensor import SparseTensor
from torch_pcops.compat.torchsparse.utils import Triple, _positive

_MOST_OFFSETS = 2**20


def fapply(
    input: SparseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> SparseTensor:
    """`fn(input.feats, ...)` on the same voxels, with the same caches."""
    return input._derived(fn(input.feats, *args, **kwargs))


def get_kernel_offsets(
    size: Triple, stride: Triple = 1, dilation: Triple = 1, device: Any = "cpu"
) -> Tensor:
    """(K, 3) int32, in the order of a layer's weights: x fastest if K is odd, else z fastest."""
    size = _positive("size", size)
    volume = integer("the kernel's volume", math.prod(size), 1, _MOST_OFFSETS)
    steps = zip(size, _positive("stride", stride), _positive("dilation", dilation), strict=True)
    axes = [[(j - (n - 1) // 2) * s * d for j in range(n)] for n, s, d in steps]
    integer("the kernel's reach", max(axis[-1] for axis in axes))
    order = -1 if volume % 2 else 1
    offsets = [offset[::order] for offset in product(*axes[::order])]
    return torch.tensor(offsets, dtype=torch.int32, device=device)
