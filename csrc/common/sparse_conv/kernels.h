// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_SPARSE_CONV_KERNELS_H
#define PCOPS_COMMON_SPARSE_CONV_KERNELS_H

#include "common/kernels.h"

#define PCOPS_SPARSE_CONV_KERNELS(X)                  \
  X(CUDA_SPARSE_CONV_WARP, "cuda.sparse_conv.warp")   \
  X(CUDA_SPARSE_CONV_TILES, "cuda.sparse_conv.tiles") \
  X(CUDA_SPARSE_CONV_SPLIT, "cuda.sparse_conv.split") \
  X(CUDA_WEIGHT_GRAD_WARP, "cuda.weight_grad.warp")   \
  X(CUDA_WEIGHT_GRAD_PANELS, "cuda.weight_grad.panels")

PCOPS_NUMBER_KERNELS(PCOPS_SPARSE_CONV_KERNELS, 6);

#endif
