"""The compiled module of torchsparse 1.0 and 1.1. Every name works on both devices."""

import torch
from torch import Tensor

from torch_pcops.compat._shared import pair_conv, voxels

sparseconv_forward = sparseconv_cpu_forward = pair_conv.convolve_into
sparseconv_backward = sparseconv_cpu_backward = pair_conv.convolve_backward
hash_forward = cpu_hash_forward = voxels.hash_voxels
kernel_hash_forward = cpu_kernel_hash_forward = voxels.hash_neighbors
convert_map_forward = cpu_convert_map_forward = voxels.convert_map
count_forward = cpu_count_forward = voxels.count
insertion_forward = cpu_insertion_forward = voxels.voxelize
insertion_backward = cpu_insertion_backward = voxels.voxelize_backward
devoxelize_forward = cpu_devoxelize_forward = voxels.devoxelize
devoxelize_backward = cpu_devoxelize_backward = voxels.devoxelize_backward
deterministic_devoxelize_forward = devoxelize_forward
deterministic_devoxelize_backward = devoxelize_backward
cpu_query_forward = voxels.query


def query_forward(hash_query: Tensor, hash_target: Tensor, idx_target: Tensor) -> list[Tensor]:
    """`cpu_query_forward`'s result, then three empty tensors in place of the old hash table."""
    found = voxels.query(hash_query, hash_target, idx_target)
    return [found, *[torch.empty(0, dtype=found.dtype, device=found.device)] * 3]
