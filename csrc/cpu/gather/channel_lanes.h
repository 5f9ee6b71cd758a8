// Between (channels, columns) rows and vectors that hold one column of up to LANES channels. In
// that form, reading or adding to all those channels at an index is one vector operation.
#ifndef PCOPS_CPU_GATHER_CHANNEL_LANES_H
#define PCOPS_CPU_GATHER_CHANNEL_LANES_H

#include "cpu/base/simd.h"

#define UNROLLED _Pragma("GCC unroll 16")

// Lanes from `a`, then `b`, laid end to end.
PCOPS_INLINE vreal vpick(vreal a, vreal b, vint from) {
#ifdef __clang__
  vreal v = a;
  FOR_LANES(i) v[i] = from[i] < LANES ? a[from[i]] : b[from[i] - LANES];
  return v;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

// Each step swaps the two off-diagonal quarters of every square of side 2 * size.
PCOPS_INLINE void vtranspose(vreal v[LANES]) {
  UNROLLED for (int size = LANES / 2; size > 0; size /= 2) {
    vint upper = {0};
    UNROLLED FOR_LANES(i) upper[i] = i & size ? LANES + i - size : i;
    UNROLLED FOR_LANES(i) {
      if (i & size) continue;
      const vreal a = v[i], b = v[i + size];
      v[i] = vpick(a, b, upper);
      v[i + size] = vpick(a, b, upper + size);
    }
  }
}

// columns[j] = column j of `channels` rows that lie `stride` apart, zero in the other lanes.
static inline void load_columns(vreal* columns, const scalar* rows, int64_t stride,
                                int64_t channels, int64_t count) {
  int64_t j = 0;
  for (; j + LANES <= count; j += LANES) {
    vreal v[LANES];
    UNROLLED FOR_LANES(c) v[c] = c < channels ? vwiden(rows + c * stride + j) : vsplat(0);
    vtranspose(v);
    UNROLLED FOR_LANES(i) columns[j + i] = v[i];
  }
  for (; j < count; j++) {
    columns[j] = vsplat(0);
    for (int64_t c = 0; c < channels; c++) columns[j][c] = widen(rows[c * stride + j]);
  }
}

// The reverse of load_columns.
static inline void store_columns(const vreal* columns, scalar* rows, int64_t stride,
                                 int64_t channels, int64_t count) {
  int64_t j = 0;
  for (; j + LANES <= count; j += LANES) {
    vreal v[LANES];
    UNROLLED FOR_LANES(i) v[i] = columns[j + i];
    vtranspose(v);
    UNROLLED FOR_LANES(c) {
      if (c < channels) vnarrow(rows + c * stride + j, v[c]);
    }
  }
  for (; j < count; j++) {
    for (int64_t c = 0; c < channels; c++) rows[c * stride + j] = narrow(columns[j][c]);
  }
}

#endif
