"""Operations on several sparse tensors."""

from collections.abc import Sequence

import torch

from torch_pcops.compat._shared.sparse_rows import merged
from torch_pcops.compat.torchsparse2.tensor import SparseTensor


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels of tensors that hold the same voxels. The result has no range."""
    joined = inputs[0]._derived(torch.cat([x.feats for x in inputs], 1))
    joined.spatial_range = None
    return joined


def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum, on the sorted union of the voxels, with the caches of the tensor that has more."""
    if a.stride != b.stride:
        raise ValueError(f"a and b must have one stride, got {a.stride} and {b.stride}")
    feats, coords = merged(torch.cat([a.feats, b.feats]), torch.cat([a.coords, b.coords]))
    total = (a if len(a.feats) >= len(b.feats) else b)._derived(feats)
    total.coords = coords
    return total
