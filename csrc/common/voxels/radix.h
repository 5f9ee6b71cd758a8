// The key by which both devices sort voxels: their place in the bounding box.
#ifndef PCOPS_COMMON_VOXELS_RADIX_H
#define PCOPS_COMMON_VOXELS_RADIX_H

#include "common/voxels/set.h"
#include "pcops/voxel_sort.h"

// A row outside the box gets the number of the box's `cells`.
PCOPS_INLINE uint64_t place_in_box(const pcops_voxel_sort_args* a, uint64_t cells, int64_t row) {
  const voxel v = voxel_load(a->coords, row);
  uint64_t key = 0;
  bool inside = true;
  for (int i = 0; i < 4; i++) {
    const uint32_t offset = (uint32_t)v.at[i] - (uint32_t)a->low[i];
    const uint32_t last = (uint32_t)a->high[i] - (uint32_t)a->low[i];
    inside &= offset <= last;
    key = key * (last + 1ULL) + offset;
  }
  return inside ? key : cells;
}

#endif
