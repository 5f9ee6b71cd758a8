// The cells of hard voxelization's grid, each named by one integer key.
#ifndef PCOPS_COMMON_VOXELS_HARD_H
#define PCOPS_COMMON_VOXELS_HARD_H

#include "common/generic.h"
#include "pcops/hard_voxels.h"

// The key of the cell that holds `point`, or -1.
PCOPS_GENERIC int64_t hard_key(const pcops_hard_voxels_args* a, const real* point) {
  int64_t key = 0;
  for (int axis = 0; axis < PCOPS_GRID_AXES; axis++) {
    if (axis == a->axes) break;
    const real place = (point[axis] - (real)a->low[axis]) / (real)a->size[axis];
    if (!(place >= 0 && place < (real)0x1p31) || (int32_t)place >= a->cells[axis]) return -1;
    key = key * a->cells[axis] + (int32_t)place;
  }
  return key;
}

// For a `point` that has a key.
PCOPS_GENERIC void hard_coords(const pcops_hard_voxels_args* a, const real* point, int32_t* out) {
  for (int axis = 0; axis < PCOPS_GRID_AXES; axis++) {
    if (axis == a->axes) break;
    out[axis] = (int32_t)((point[axis] - (real)a->low[axis]) / (real)a->size[axis]);
  }
}

// An open-addressing table for `keys` keys has 2^bits slots, and is at most half full.
static inline int hard_table_bits(int64_t keys) {
  int bits = 1;
  while ((int64_t)1 << bits < 2 * keys) bits++;
  return bits;
}

// Fibonacci hashing, twice over, since keys of a wall or a column are evenly spaced.
PCOPS_INLINE uint32_t hard_first_slot(int64_t key, int bits) {
  const uint64_t mixed = (uint64_t)key * 0x9e3779b97f4a7c15U;
  return (uint32_t)((mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15U >> (64 - bits));
}

#endif
