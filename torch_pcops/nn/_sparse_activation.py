"""Layers that act on each voxel's features alone."""

import torch
from torch.nn import Module

from torch_pcops.sparse._tensor import SparseTensor, require_sparse


class SparseReLU(Module):
    """``ReLU`` on the features of a sparse tensor."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse("x", x)
        return x._on(x._level, torch.nn.functional.relu(x.feats, self.inplace))


class SparseLeakyReLU(Module):
    """``LeakyReLU`` on the features of a sparse tensor."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse("x", x)
        feats = torch.nn.functional.leaky_relu(x.feats, self.negative_slope, self.inplace)
        return x._on(x._level, feats)

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class SparsePointwise(Module):
    """Applies a module for (N, C) tensors, such as ``GELU`` or ``Linear``, to the features.

    Example:
        >>> from torch_pcops.sparse import SparseTensor
        >>> x = SparseTensor(torch.zeros(1, 2), torch.tensor([[0, 4, 5, 6]]))
        >>> SparsePointwise(torch.nn.Sigmoid())(x).feats
        tensor([[0.5000, 0.5000]])
    """

    def __init__(self, module: Module) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        self.module = module

    def forward(self, x: SparseTensor) -> SparseTensor:
        require_sparse("x", x)
        return x.with_feats(self.module(x.feats))
