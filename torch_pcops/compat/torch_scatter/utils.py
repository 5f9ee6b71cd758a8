"""The helper of torch_scatter that other libraries import."""

from torch import Tensor

from torch_pcops.compat.torch_scatter._layout import aligned


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` expanded to the shape of `other`. A vector lies along `dim`."""
    return aligned(src, other.dim(), dim % max(other.dim(), 1)).expand(other.shape)
