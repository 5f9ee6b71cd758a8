// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_GATHER_KERNELS_H
#define PCOPS_COMMON_GATHER_KERNELS_H

#include "common/kernels.h"

#define PCOPS_GATHER_KERNELS(X)                                     \
  X(CPU_GATHER_ROWS, "cpu.gather.rows")                             \
  X(CPU_GATHER_LANES, "cpu.gather.lanes")                           \
  X(CPU_GATHER_BACKWARD_ROWS, "cpu.gather_backward.rows")           \
  X(CPU_GATHER_BACKWARD_LANES, "cpu.gather_backward.lanes")         \
  X(CUDA_GATHER_DIRECT, "cuda.gather.direct")                       \
  X(CUDA_GATHER_INTERLEAVED, "cuda.gather.interleaved")             \
  X(CUDA_GATHER_STAGED, "cuda.gather.staged")                       \
  X(CUDA_GATHER_FLAT, "cuda.gather.flat")                           \
  X(CUDA_INTERPOLATE_DIRECT, "cuda.interpolate.direct")             \
  X(CUDA_INTERPOLATE_INTERLEAVED, "cuda.interpolate.interleaved")   \
  X(CUDA_INTERPOLATE_STAGED, "cuda.interpolate.staged")             \
  X(CUDA_INTERPOLATE_FLAT, "cuda.interpolate.flat")                 \
  X(CUDA_GATHER_BACKWARD_FLAT, "cuda.gather_backward.flat")         \
  X(CUDA_GATHER_BACKWARD_IN_PLACE, "cuda.gather_backward.in_place") \
  X(CUDA_GATHER_BACKWARD_ATOMICS, "cuda.gather_backward.atomics")   \
  X(CUDA_GATHER_BACKWARD_ONE_TILE, "cuda.gather_backward.one_tile") \
  X(CUDA_GATHER_BACKWARD_TILES, "cuda.gather_backward.tiles")       \
  X(CUDA_GATHER_BACKWARD_SORTED, "cuda.gather_backward.sorted")

PCOPS_NUMBER_KERNELS(PCOPS_GATHER_KERNELS, 3);

#endif
