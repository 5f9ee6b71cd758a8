// The order in which the PointNet++ sampling kernel's tree reduction breaks ties.
#ifndef PCOPS_COMMON_COMPAT_TIE_ORDER_H
#define PCOPS_COMMON_COMPAT_TIE_ORDER_H

#include "common/base.h"

// The old reduction has 2^bits threads. Each holds `each` points, and the first `extra` one more.
typedef struct {
  int bits;
  uint32_t each, extra;
} tie_order;

enum { TIE_MOST_THREADS = 1024 };

PCOPS_INLINE tie_order tie_order_of(int64_t n, int threads) {
  int bits = 0;
  while ((2 << bits) <= pcops_min(n, threads)) bits++;
  const tie_order order = {bits, (uint32_t)(n >> bits), (uint32_t)(n % (1 << bits))};
  return order;
}

// A number below 2^31 that sorts points as their ranks do, and the point that has it.
PCOPS_INLINE uint32_t tie_key(tie_order order, uint32_t point) {
  uint32_t key = point >> order.bits;
  for (int bit = 0; bit < order.bits; bit++) key |= (point >> bit & 1) << (30 - bit);
  return key;
}

PCOPS_INLINE uint32_t tie_point_of_key(tie_order order, uint32_t key) {
  uint32_t point = key << order.bits & INT32_MAX;
  for (int bit = 0; bit < order.bits; bit++) point |= (key >> (30 - bit) & 1) << bit;
  return point;
}

// The point of a given rank. Each step halves the threads by their next lowest bit, even first.
PCOPS_INLINE int64_t tie_point_of_rank(tie_order order, uint32_t rank) {
  uint32_t thread = 0;
  for (int bit = 0; bit < order.bits; bit++) {
    const uint32_t longer = (order.extra + (2U << bit) - 1 - thread) >> (bit + 1);
    const uint32_t even = (order.each << (order.bits - bit - 1)) + longer;
    thread |= (uint32_t)(rank >= even) << bit;
    rank -= rank >= even ? even : 0;
  }
  return ((int64_t)rank << order.bits) + thread;
}

// The same where the threads' winners are compared in their plain order.
PCOPS_INLINE int64_t tie_point_of_plain_rank(uint32_t n, uint32_t threads, uint32_t rank) {
  const uint32_t each = n / threads, extra = n % threads, in_longer = extra * (each + 1);
  if (rank < in_longer) return (int64_t)(rank % (each + 1)) * threads + rank / (each + 1);
  rank -= in_longer;
  return (int64_t)(rank % each) * threads + extra + rank / each;
}

#endif
