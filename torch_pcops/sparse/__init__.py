"""Sparse voxel tensors and their convolution."""

from torch_pcops.sparse._assemble import cat as cat
from torch_pcops.sparse._assemble import collate as collate
from torch_pcops.sparse._assemble import from_dense as from_dense
from torch_pcops.sparse._conv3d import conv3d as conv3d
from torch_pcops.sparse._conv3d import kernel_map as kernel_map
from torch_pcops.sparse._convert import convert_weight as convert_weight
from torch_pcops.sparse._hard_voxelize import hard_voxelize as hard_voxelize
from torch_pcops.sparse._init import init_weight_ as init_weight_
from torch_pcops.sparse._map import KernelMap as KernelMap
from torch_pcops.sparse._sets import coalesce as coalesce
from torch_pcops.sparse._sets import lookup as lookup
from torch_pcops.sparse._sets import union as union
from torch_pcops.sparse._tensor import SparseTensor as SparseTensor
from torch_pcops.sparse._voxelize import devoxelize as devoxelize
from torch_pcops.sparse._voxelize import voxelize as voxelize
