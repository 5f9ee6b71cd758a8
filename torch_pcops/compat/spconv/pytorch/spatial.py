"""Layers that only choose rows."""

from torch_pcops.compat._shared.sparse_rows import first_rows
from torch_pcops.compat.spconv.pytorch._voxels import Voxels
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor
from torch_pcops.compat.spconv.pytorch.modules import SparseModule


class RemoveDuplicate(SparseModule):
    """Keeps each voxel's first row."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return x.select_by_index(first_rows(Voxels(x.indices).coords))
