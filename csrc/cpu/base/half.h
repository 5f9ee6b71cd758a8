// float16 and bfloat16, stored as bits, to and from float. Narrowing rounds to nearest even.
#ifndef PCOPS_CPU_BASE_HALF_H
#define PCOPS_CPU_BASE_HALF_H

#include <string.h>

#include "common/base.h"

PCOPS_INLINE uint32_t bits_of_float(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

PCOPS_INLINE float float_of_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

PCOPS_INLINE float widen_bf16(uint16_t x) { return float_of_bits((uint32_t)x << 16); }

PCOPS_INLINE uint16_t narrow_bf16(float x) {
  const uint32_t bits = bits_of_float(x);
  return x != x ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#ifdef __F16C__
#include <immintrin.h>

PCOPS_INLINE float widen_f16(uint16_t x) { return _cvtsh_ss(x); }
PCOPS_INLINE uint16_t narrow_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
PCOPS_INLINE float widen_f16(uint16_t x) {
  __fp16 half;
  memcpy(&half, &x, sizeof half);
  return half;
}

PCOPS_INLINE uint16_t narrow_f16(float x) {
  const __fp16 half = (__fp16)x;
  uint16_t bits;
  memcpy(&bits, &half, sizeof bits);
  return bits;
}
#else
PCOPS_INLINE float widen_f16(uint16_t x) {
  const uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = x & 0x7fff;
  if (rest >= 0x7c00) return float_of_bits(sign | 0x7f800000 | rest << 13);
  if (rest < 0x0400) return float_of_bits(sign | bits_of_float((float)rest * 0x1p-24F));
  return float_of_bits(sign | ((rest << 13) + (112U << 23)));
}

PCOPS_INLINE uint16_t narrow_f16(float x) {
  const uint32_t sign = bits_of_float(x) >> 16 & 0x8000, rest = bits_of_float(x) & 0x7fffffff;
  if (rest >= 0x47800000) return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
  // Adding 0.5 leaves a subnormal's rounded significand in the low bits.
  if (rest < 0x38800000) return (uint16_t)(sign | bits_of_float(float_of_bits(rest) + 0.5F));
  return (uint16_t)(sign | (rest - (112U << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}
#endif

#endif
