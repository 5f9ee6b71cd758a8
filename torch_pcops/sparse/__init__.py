"""Sparse voxel tensors and their convolution."""

from torch_pcops.sparse._map import KernelMap as KernelMap
