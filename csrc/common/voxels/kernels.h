// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_VOXELS_KERNELS_H
#define PCOPS_COMMON_VOXELS_KERNELS_H

#include "common/kernels.h"

#define PCOPS_VOXELS_KERNELS(X)                           \
  X(CPU_MERGE_VOXELS_HASHED, "cpu.merge_voxels.hashed")   \
  X(CPU_MERGE_VOXELS_SORTED, "cpu.merge_voxels.sorted")   \
  X(CUDA_MERGE_VOXELS_HASHED, "cuda.merge_voxels.hashed") \
  X(CUDA_MERGE_VOXELS_SORTED, "cuda.merge_voxels.sorted")

PCOPS_NUMBER_KERNELS(PCOPS_VOXELS_KERNELS, 5);

#endif
