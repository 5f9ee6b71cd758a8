"""OpenPCDet's `ingroup_inds_cuda`."""

import torch
from torch import Tensor

from torch_pcops._core.arguments import tensor
from torch_pcops.compat._shared.detection import buffer


def forward(group_inds: Tensor, out_inds: Tensor) -> None:
    """Each element's rank within its group, in the order of their index."""
    size = len(tensor("group_inds", group_inds, "N"))
    groups, order = buffer("group_inds", group_inds, torch.int64, size).sort(stable=True)
    ranks = torch.arange(size, device=groups.device) - torch.searchsorted(groups, groups)
    buffer("out_inds", out_inds, torch.int64, size).scatter_(0, order, ranks)
