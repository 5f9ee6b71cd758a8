// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_ROWS_KERNELS_H
#define PCOPS_COMMON_ROWS_KERNELS_H

#include "common/kernels.h"

#define PCOPS_ROWS_KERNELS(X)                                 \
  X(CPU_SCATTER_ROWS_DIRECT, "cpu.scatter_rows.direct")       \
  X(CPU_SCATTER_ROWS_SORTED, "cpu.scatter_rows.sorted")       \
  X(CUDA_SCATTER_ROWS_SORTED, "cuda.scatter_rows.sorted")     \
  X(CUDA_SCATTER_ROWS_ATOMICS, "cuda.scatter_rows.atomics")   \
  X(CUDA_INVERT_INDEX_ONE_WAVE, "cuda.invert_index.one_wave") \
  X(CUDA_INVERT_INDEX_RADIX, "cuda.invert_index.radix")

PCOPS_NUMBER_KERNELS(PCOPS_ROWS_KERNELS, 4);

#endif
