// A radix sort over the bits in which voxels differ, from z to the batch index.
#ifndef PCOPS_CPU_VOXELS_SORT_H
#define PCOPS_CPU_VOXELS_SORT_H

#include "common/voxels/set.h"

enum { DIGIT_BITS = 12, DIGITS = 1 << DIGIT_BITS };

typedef struct {
  voxel key;
  int32_t label;
} labelled_voxel;

// Some bits of a column's distance from its lowest value.
typedef struct {
  int column, shift;
  uint32_t mask, low;
} digit;

PCOPS_INLINE uint32_t digit_of(digit d, const labelled_voxel* item) {
  return ((uint32_t)item->key.at[d.column] - d.low) >> d.shift & d.mask;
}

static inline void sort_by_digit(digit d, const labelled_voxel* from, labelled_voxel* to,
                                 int64_t count) {
  int32_t next[DIGITS + 1];
  for (uint32_t value = 0; value <= d.mask + 1; value++) next[value] = 0;
  for (int64_t i = 0; i < count; i++) next[digit_of(d, from + i) + 1]++;
  for (uint32_t value = 1; value <= d.mask; value++) next[value] += next[value - 1];
  for (int64_t i = 0; i < count; i++) to[next[digit_of(d, from + i)]++] = from[i];
}

// Returns whichever of `items` and `spare` ends up sorted.
static inline labelled_voxel* sort_voxels(labelled_voxel* items, labelled_voxel* spare,
                                          int64_t count) {
  if (count == 0) return items;
  voxel low = items[0].key, high = low;
  for (int64_t i = 1; i < count; i++) {
    for (int column = 0; column < 4; column++) {
      const int32_t x = items[i].key.at[column];
      low.at[column] = x < low.at[column] ? x : low.at[column];
      high.at[column] = x > high.at[column] ? x : high.at[column];
    }
  }
  for (int column = 3; column >= 0; column--) {
    const uint64_t span = (uint32_t)high.at[column] - (uint32_t)low.at[column];
    for (int shift = 0; span >> shift != 0; shift += DIGIT_BITS) {
      const int bits = (int)pcops_min(64 - __builtin_clzll(span) - shift, DIGIT_BITS);
      const digit d = {column, shift, (1U << bits) - 1, (uint32_t)low.at[column]};
      sort_by_digit(d, items, spare, count);
      labelled_voxel* sorted = spare;
      spare = items;
      items = sorted;
    }
  }
  return items;
}

#endif
