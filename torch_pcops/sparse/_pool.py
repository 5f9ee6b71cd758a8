"""Pooling over the windows of a kernel map."""

import torch
from torch import Tensor

from torch_pcops._ops.rows.reduce import pool_rows
from torch_pcops.sparse._map import KernelMap
from torch_pcops.sparse._twins import TwinMap


def pool_windows(feats: Tensor, kernel_map: KernelMap, reduce: str) -> Tensor:
    """The "mean" or "max" of the rows that each output of the map reads."""
    differentiated = torch.is_grad_enabled() and feats.requires_grad
    reversible = differentiated and not isinstance(kernel_map, TwinMap)
    reverse = kernel_map.transposed().table if reversible else None
    return pool_rows(feats, kernel_map.table, reverse, kernel_map.rows_out, False, reduce == "max")[
        0
    ]
