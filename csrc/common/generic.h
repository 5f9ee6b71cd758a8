// Formulas over `real`, written once. Under nvcc they are templates that deduce `real` from an
// argument; in C it is the type of the variant being compiled.
#ifndef PCOPS_COMMON_GENERIC_H
#define PCOPS_COMMON_GENERIC_H

#ifdef __CUDACC__
#include "cuda/base/runtime.cuh"

#define PCOPS_GENERIC      \
  template <typename real> \
  static __device__ __forceinline__

// real_product is never fused into a later sum.
__device__ inline float real_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double real_product(double a, double b) { return __dmul_rn(a, b); }
PCOPS_GENERIC real real_fma(real a, real b, real c) { return fma(a, b, c); }
PCOPS_GENERIC real real_abs(real x) { return fabs(x); }
PCOPS_GENERIC real real_floor(real x) { return floor(x); }

// For an `x` that is not subnormal.
__device__ inline double real_rsqrt(double x) { return rsqrt(x); }
__device__ inline float real_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float widen_f16(uint16_t x) { return __half2float(__ushort_as_half(x)); }
__device__ inline float widen_bf16(uint16_t x) { return __uint_as_float(uint32_t{x} << 16); }
__device__ inline uint16_t narrow_f16(float x) { return __half_as_ushort(__float2half(x)); }
__device__ inline uint16_t narrow_bf16(float x) {
  return __bfloat16_as_ushort(__float2bfloat16(x));
}
#else
#include "cpu/base/simd.h"

#define PCOPS_GENERIC PCOPS_INLINE

PCOPS_INLINE real real_product(real a, real b) { return a * b; }
PCOPS_INLINE real real_floor(real x) { return BY_REAL(floorf, floor)(x); }
PCOPS_INLINE real real_rsqrt(real x) { return 1 / real_sqrt(x); }
#endif

// Element `i` of an array of any floating type.
PCOPS_GENERIC void load_element(real* to, const void* data, pcops_dtype dtype, int64_t i) {
  if (dtype == PCOPS_F32) {
    *to = (real)((const float*)data)[i];
  } else if (dtype == PCOPS_F64) {
    *to = (real)((const double*)data)[i];
  } else {
    const uint16_t bits = ((const uint16_t*)data)[i];
    *to = dtype == PCOPS_F16 ? widen_f16(bits) : widen_bf16(bits);
  }
}

PCOPS_GENERIC void store_element(void* data, pcops_dtype dtype, int64_t i, real x) {
  if (dtype == PCOPS_F32) {
    ((float*)data)[i] = (float)x;
  } else if (dtype == PCOPS_F64) {
    ((double*)data)[i] = x;
  } else {
    ((uint16_t*)data)[i] = dtype == PCOPS_F16 ? narrow_f16((float)x) : narrow_bf16((float)x);
  }
}

#endif
