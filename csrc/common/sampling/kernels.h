// The kernels among which this family chooses: see common/kernels.h.
#ifndef PCOPS_COMMON_SAMPLING_KERNELS_H
#define PCOPS_COMMON_SAMPLING_KERNELS_H

#include "common/kernels.h"

#define PCOPS_SAMPLING_KERNELS(X)                       \
  X(CPU_SAMPLING_STREAMED, "cpu.sampling.streamed")     \
  X(CPU_SAMPLING_TREE, "cpu.sampling.tree")             \
  X(CPU_SAMPLING_ROUNDS, "cpu.sampling.rounds")         \
  X(CUDA_SAMPLING_REGISTERS, "cuda.sampling.registers") \
  X(CUDA_SAMPLING_ROUNDS, "cuda.sampling.rounds")       \
  X(CUDA_SAMPLING_STREAMED, "cuda.sampling.streamed")

PCOPS_NUMBER_KERNELS(PCOPS_SAMPLING_KERNELS, 1);

#endif
