"""The residual block, whose addition and ReLU ride in its last layer's pass."""

from torch.nn import Module

from torch_pcops._core.torch_internals import is_watched
from torch_pcops.nn._sparse_conv import FusedConv3d
from torch_pcops.nn._sparse_norm import SparseBatchNorm
from torch_pcops.nn._sparse_sequence import layers_of, run_layers
from torch_pcops.sparse._tensor import SparseTensor


def _can_add(layer: Module) -> bool:
    return type(layer) in (SparseBatchNorm, FusedConv3d) and not (layer.relu or is_watched(layer))


class SparseResidual(Module):
    """``relu(main(x) + shortcut(x))``; without a `shortcut`, `x` itself is added.

    If `main` is a ``Sequential`` that ends in a :class:`SparseBatchNorm`, that layer adds and
    rectifies in its own pass, unless either has hooks. After :func:`fuse_for_inference` the last
    convolution does.

    Example:
        >>> from torch_pcops.nn import SparseConv3d
        >>> block = SparseResidual(torch.nn.Sequential(SparseConv3d(2, 2), SparseBatchNorm(2)))
        >>> x = SparseTensor(torch.tensor([[-1.0, 5.0]]), torch.tensor([[0, 4, 5, 6]]))
        >>> block(x).feats.detach()
        tensor([[0., 5.]])
    """

    def __init__(self, main: Module, shortcut: Module | None = None) -> None:
        super().__init__()
        if not isinstance(main, Module):
            raise TypeError(f"main must be a torch.nn.Module, got {type(main).__name__}")
        if not (shortcut is None or isinstance(shortcut, Module)):
            raise TypeError(f"shortcut must be a torch.nn.Module, got {type(shortcut).__name__}")
        self.main, self.shortcut = main, shortcut

    def forward(self, x: SparseTensor) -> SparseTensor:
        layers, shortcut = layers_of(self.main), self.shortcut
        skip = x if shortcut is None else run_layers(layers_of(shortcut), x)
        if layers and _can_add(layers[-1]):
            return run_layers(layers, x, skip)
        total = run_layers(layers, x) + skip
        return total._on(total._level, total.feats.relu_())
