"""From a sparse tensor to a volume."""

from collections.abc import Sequence

from torch import Tensor

from torch_pcops.compat._shared.sparse_rows import to_volume


def to_dense(feats: Tensor, coords: Tensor, spatial_range: Sequence[int]) -> Tensor:
    """(*spatial_range, C), zero where there is no voxel."""
    return to_volume(feats, coords, spatial_range, False)
