"""Layers that make or take lists of sparse tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor
from torch_pcops.compat.spconv.pytorch.functional import _require_one_grid, sparse_add
from torch_pcops.compat.spconv.pytorch.modules import SparseModule

__all__ = ["AddTable", "ConcatTable", "JoinTable"]


def _aligned_features(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    _require_one_grid(tensors)
    if len(rows := {len(x.indices) for x in tensors}) != 1:
        raise ValueError(
            f"the tensors must have the same voxels, got {rows} rows: see AddTableMisaligned"
        )
    return [x.features for x in tensors]


class _Table(SparseModule):
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class JoinTable(_Table):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_aligned_features(input), 1))


class AddTable(_Table):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _aligned_features(input)
        return input[0].replace_feature(sum(others, first))


class AddTableMisaligned(_Table):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    """Gives its input to each of its modules."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]

    def input_spatial_size(self, out_size: Any) -> Any:
        first: Any = self._modules["0"]
        return first.input_spatial_size(out_size)
