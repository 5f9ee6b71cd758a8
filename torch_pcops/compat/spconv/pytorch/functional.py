"""Sums of tensors on different voxels."""

from collections.abc import Sequence

import torch

from torch_pcops._ops.rows.reduce import reduce_scattered
from torch_pcops.compat._shared.sparse_rows import merged
from torch_pcops.compat._shared.unserved import unserved
from torch_pcops.compat.spconv.pytorch._voxels import Voxels
from torch_pcops.compat.spconv.pytorch.core import SparseConvTensor
from torch_pcops.sparse._engine import lookup_rows


def _require_one_grid(tensors: Sequence[SparseConvTensor]) -> None:
    grids = {(int(x.batch_size), *x.spatial_shape) for x in tensors}
    if len(grids) != 1:
        raise ValueError(f"the tensors must have one batch_size and spatial_shape, got {grids}")


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum, on the union of the voxels.

    If one tensor has them all, the sum has its rows and its keys. Otherwise the voxels are sorted,
    and no key is left.
    """
    _require_one_grid(tens)
    largest = max(tens, key=lambda x: len(x.indices))
    feats = torch.cat([x.features for x in tens])
    coords = torch.cat([Voxels(x.indices).coords for x in tens])
    rows = lookup_rows(Voxels(largest.indices).coords, coords)
    if (rows >= 0).all():
        return largest.replace_feature(reduce_scattered(feats, rows[None], len(largest.indices)))
    feats, coords = merged(feats, coords)
    indices = coords[:, : largest.indices.shape[1]].contiguous()
    return SparseConvTensor(feats, indices, largest.spatial_shape, largest.batch_size)


sparse_add_hash_based = sparse_add

implicit_gemm = unserved("spconv.pytorch.functional.implicit_gemm")
indice_conv = unserved("spconv.pytorch.functional.indice_conv")
indice_inverse_conv = unserved("spconv.pytorch.functional.indice_inverse_conv")
indice_maxpool = unserved("spconv.pytorch.functional.indice_maxpool")
indice_subm_conv = unserved("spconv.pytorch.functional.indice_subm_conv")
