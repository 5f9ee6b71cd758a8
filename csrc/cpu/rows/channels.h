// Walking the channels of a row a vector at a time, where the last vector may be short.
#ifndef PCOPS_CPU_ROWS_CHANNELS_H
#define PCOPS_CPU_ROWS_CHANNELS_H

#include "cpu/base/simd.h"

#if !defined(PCOPS_TYPE_F16) && !defined(PCOPS_TYPE_BF16)
#define FULL_WIDTH  // elements are stored as they are computed
#endif

// The first `left` elements, or LANES if there are more, and then zeros.
PCOPS_INLINE vreal vwiden_up_to(const scalar* from, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) return vwiden(from);
#if defined(FULL_WIDTH) && defined(__AVX512F__)
  return X86(maskz_loadu)((vmask)((1U << left) - 1), from);
#elif defined(FULL_WIDTH) && defined(__AVX2__)
  vint lanes;
  FOR_LANES(i) lanes[i] = i;
  return X86(maskload)(from, (__m256i)(lanes < (lane_int)left));
#else
  vreal v = {0};
  FOR_LANES(i) {
    if (i < left) v[i] = widen(from[i]);
  }
  return v;
#endif
}

PCOPS_INLINE void vnarrow_up_to(scalar* to, vreal v, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) {
    vnarrow(to, v);
    return;
  }
#if defined(FULL_WIDTH) && defined(__AVX512F__)
  X86(mask_storeu)(to, (vmask)((1U << left) - 1), v);
#else
  FOR_LANES(i) {
    if (i < left) to[i] = narrow(v[i]);
  }
#endif
}

// Starts loading a row that is about to be read.
PCOPS_INLINE void prefetch_row(const void* row, int64_t bytes) {
  for (int64_t at = 0; at < pcops_min(bytes, 512); at += 64)
    __builtin_prefetch((const char*)row + at);
}

#endif
