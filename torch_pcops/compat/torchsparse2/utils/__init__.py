"""Helpers for arguments and data sets."""

from typing import Any

import torch
from torch import Tensor

from torch_pcops.compat.torchsparse.utils import make_ntuple as make_ntuple
from torch_pcops.compat.torchsparse2.utils.to_dense import to_dense as to_dense


def make_tensor(x: Any, dtype: torch.dtype, device: Any) -> Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    return -(-x // divisor) * divisor
