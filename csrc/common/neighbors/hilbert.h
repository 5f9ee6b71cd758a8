// The Hilbert curve. It never jumps, so runs along it have tighter boxes than in Morton order.
#ifndef PCOPS_COMMON_NEIGHBORS_HILBERT_H
#define PCOPS_COMMON_NEIGHBORS_HILBERT_H

#include "common/base.h"

// Unrolled, a C loop over cells vectorises.
#ifdef __CUDACC__
#define PCOPS_HILBERT_UNROLL
#else
#define PCOPS_HILBERT_UNROLL _Pragma("GCC unroll 16")
#endif

// Reflects `x` below `bit` if `axis` has that bit, and otherwise swaps the two below it.
PCOPS_INLINE void pcops_hilbert_turn(uint32_t* x, uint32_t* axis, int bit) {
  const uint32_t below = (1U << bit) - 1, set = 0U - (*axis >> bit & 1);
  const uint32_t swapped = (*x ^ *axis) & below & ~set;
  *axis ^= swapped;
  *x ^= swapped | (below & set);
}

// Turns a cell of a grid of side 2^bits into the three interleaved digits of its place on the
// curve, `x` highest (J. Skilling, "Programming the Hilbert curve", 2004).
PCOPS_INLINE void pcops_hilbert_digits(uint32_t* x, uint32_t* y, uint32_t* z, int bits) {
  PCOPS_HILBERT_UNROLL
  for (int bit = bits - 1; bit > 0; bit--) {
    *x ^= ((1U << bit) - 1) & (0U - (*x >> bit & 1));
    pcops_hilbert_turn(x, y, bit);
    pcops_hilbert_turn(x, z, bit);
  }
  *y ^= *x;
  *z ^= *y;
  uint32_t parity = *z >> 1;
  for (int shift = 1; shift < 32; shift *= 2) parity ^= parity >> shift;
  *x ^= parity;
  *y ^= parity;
  *z ^= parity;
}

// Moves bit i of the lowest ten to bit 3 i.
PCOPS_INLINE uint32_t pcops_spread_bits(uint32_t v) {
  v = (v & 0x3ffU) | (v & 0x300U) << 16;
  v = ((v & 0x30000ffU) | (v & 0xf0U) << 8) & 0x300f00fU;
  v = (v | v << 4) & 0x30c30c3U;
  return (v | v << 2) & 0x9249249U;
}

PCOPS_INLINE uint32_t pcops_interleave(uint32_t x, uint32_t y, uint32_t z) {
  return pcops_spread_bits(x) << 2 | pcops_spread_bits(y) << 1 | pcops_spread_bits(z);
}

#endif
