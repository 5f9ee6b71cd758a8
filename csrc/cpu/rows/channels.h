// Walking the channels of a row a vector at a time, where the last vector may be short.
#ifndef PCOPS_CPU_ROWS_CHANNELS_H
#define PCOPS_CPU_ROWS_CHANNELS_H

#include "cpu/base/simd.h"

// The first `left` elements, or LANES if there are more, and then zeros.
PCOPS_INLINE vreal vwiden_up_to(const scalar* from, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) return vwiden(from);
  vreal v = {0};
  FOR_LANES(i) {
    if (i < left) v[i] = widen(from[i]);
  }
  return v;
}

PCOPS_INLINE void vnarrow_up_to(scalar* to, vreal v, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) {
    vnarrow(to, v);
    return;
  }
  for (int i = 0; i < left; i++) to[i] = narrow(v[i]);
}

#endif
