"""Operations on several sparse tensors."""

from collections.abc import Sequence

import torch

from torch_pcops.compat.torchsparse.tensor import SparseTensor


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels of tensors that hold the same voxels."""
    feats = torch.cat([x.feats for x in inputs], 1)
    return inputs[0]._derived(feats)
