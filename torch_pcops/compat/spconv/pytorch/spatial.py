"""Layers that only choose rows."""

import torch

from torch_pcops.compat.spconv.pytorch._voxels import Voxels
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor
from torch_pcops.compat.spconv.pytorch.modules import SparseModule
from torch_pcops.sparse._engine import lookup_rows


class RemoveDuplicate(SparseModule):
    """Keeps each voxel's first row."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        coords = Voxels(x.indices).coords
        first = lookup_rows(coords, coords)
        return x.select_by_index(first == torch.arange(len(first), device=first.device))
