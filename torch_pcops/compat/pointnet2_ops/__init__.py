"""Pointnet2_PyTorch's `pointnet2_ops` package."""

from torch_pcops.compat.pointnet2_ops import _ext as _ext
from torch_pcops.compat.pointnet2_ops import pointnet2_modules as pointnet2_modules
from torch_pcops.compat.pointnet2_ops import pointnet2_utils as pointnet2_utils

__version__ = "3.0.0"
