"""The networks of 1.4, on this version's convolution."""

from torch_pcops.compat.torchsparse import backbones as _older
from torch_pcops.compat.torchsparse2.nn.modules import Conv3d


class SparseConvBlock(_older.SparseConvBlock):
    _CONV = Conv3d


class SparseConvTransposeBlock(_older.SparseConvTransposeBlock):
    _CONV = Conv3d


class SparseResBlock(_older.SparseResBlock):
    _CONV = Conv3d


class SparseResNet(_older.SparseResNet):
    _BLOCKS = SparseConvBlock, SparseConvTransposeBlock, SparseResBlock


class SparseResNet21D(SparseResNet, _older.SparseResNet21D):
    pass


class SparseResUNet(_older.SparseResUNet):
    _BLOCKS = SparseConvBlock, SparseConvTransposeBlock, SparseResBlock


class SparseResUNet42(SparseResUNet, _older.SparseResUNet42):
    pass
