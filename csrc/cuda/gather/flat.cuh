// The gather kernels for many small clouds.
#pragma once

#include "cuda/base/runtime.cuh"
#include "pcops/gather.h"

namespace pcops::flat {

// Gathers or interpolates, and makes the weights' gradient. Both count their threads in 32 bits.
inline bool can_read(const pcops_gather_args& a) {
  return a.batch <=
         INT32_MAX / pcops_max(a.columns, 1) / pcops_max(pcops_max(a.channels, a.neighbors), 1);
}
pcops_status read(pcops_context* ctx, const pcops_gather_args& a);
pcops_status multiply(pcops_context* ctx, const pcops_gather_args& a);

// The features' gradient, in a fixed order. A block holds the sums of kRowThreads rows, an odd
// number of words apart so that they fall into different banks.
constexpr int kRowThreads = 64;
__host__ __device__ inline int64_t row_stride(const pcops_gather_args& a) { return a.points | 1; }
inline int64_t shared_bytes(const pcops_gather_args& a) {
  return kRowThreads * row_stride(a) * (a.dtype == PCOPS_F64 ? 8 : 4);
}
pcops_status add(pcops_context* ctx, const pcops_gather_args& a);

}  // namespace pcops::flat
