"""Layers for point clouds and sparse voxels."""

from torch_pcops.nn._graphed import graphed as graphed
from torch_pcops.nn._points import FeaturePropagation as FeaturePropagation
from torch_pcops.nn._points import SetAbstraction as SetAbstraction
from torch_pcops.nn._sparse_activation import SparseLeakyReLU as SparseLeakyReLU
from torch_pcops.nn._sparse_activation import SparsePointwise as SparsePointwise
from torch_pcops.nn._sparse_activation import SparseReLU as SparseReLU
from torch_pcops.nn._sparse_cloud_norm import SparseGroupNorm as SparseGroupNorm
from torch_pcops.nn._sparse_cloud_norm import SparseInstanceNorm as SparseInstanceNorm
from torch_pcops.nn._sparse_cloud_norm import SparseLayerNorm as SparseLayerNorm
from torch_pcops.nn._sparse_conv import SparseConv2d as SparseConv2d
from torch_pcops.nn._sparse_conv import SparseConv3d as SparseConv3d
from torch_pcops.nn._sparse_fuse import fuse_for_inference as fuse_for_inference
from torch_pcops.nn._sparse_norm import SparseBatchNorm as SparseBatchNorm
from torch_pcops.nn._sparse_pool import SparseAvgPool2d as SparseAvgPool2d
from torch_pcops.nn._sparse_pool import SparseAvgPool3d as SparseAvgPool3d
from torch_pcops.nn._sparse_pool import SparseGlobalAvgPool as SparseGlobalAvgPool
from torch_pcops.nn._sparse_pool import SparseGlobalMaxPool as SparseGlobalMaxPool
from torch_pcops.nn._sparse_pool import SparseMaxPool2d as SparseMaxPool2d
from torch_pcops.nn._sparse_pool import SparseMaxPool3d as SparseMaxPool3d
from torch_pcops.nn._sparse_residual import SparseResidual as SparseResidual
