// The tensor cores' product of doubles, whose every step rounds as an FMA does.
#pragma once

#include "cuda/sparse_conv/ptx/mma.cuh"

namespace pcops {

// d (16 x 8) += a (16 x 8) b (8 x 8), laid out as warp_mma's are for TF32: lane 4 g + t gives rows
// g and g + 8 of a's column t, then of its column t + 4, and rows t and t + 4 of b's column g.
__device__ inline void warp_mma_f64(double* d, const double (&a)[4], double b0, double b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#elif __CUDA_ARCH__ >= 800
#pragma unroll
  for (int i = 0; i < 4; i++) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(i < 2 ? b0 : b1));
  }
#else
  const auto add = [](double sum, double x, double y) { return fma(x, y, sum); };
  mma_by_shuffles(d, a[0], a[1], b0, add);
  mma_by_shuffles(d, a[2], a[3], b1, add);
#endif
}

}  // namespace pcops
