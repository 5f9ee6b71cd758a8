"""mmdetection3d 0.x's `sparse_conv_ext`. Each function takes every floating type."""

from torch_pcops.compat._shared import indice_conv
from torch_pcops.compat._shared.unserved import unserved

get_indice_pairs_2d = get_indice_pairs_3d = indice_conv.get_indice_pairs
indice_conv_fp32 = indice_conv_half = indice_conv.indice_conv
indice_conv_backward_fp32 = indice_conv_backward_half = indice_conv.indice_conv_backward
fused_indice_conv_fp32 = fused_indice_conv_half = indice_conv.fused_indice_conv
indice_maxpool_fp32 = indice_maxpool_half = indice_conv.indice_maxpool
indice_maxpool_backward_fp32 = indice_maxpool_backward_half = indice_conv.indice_maxpool_backward

get_indice_pairs_4d = unserved("sparse_conv_ext.get_indice_pairs_4d")
get_indice_pairs_grid_2d = unserved("sparse_conv_ext.get_indice_pairs_grid_2d")
get_indice_pairs_grid_3d = unserved("sparse_conv_ext.get_indice_pairs_grid_3d")
