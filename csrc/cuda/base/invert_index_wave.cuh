// What invert_index shares with its sort for small indices.
#pragma once

#include "cuda/base/invert_index.cuh"

namespace pcops {

// The target of `entry`, which holds `value`.
__device__ inline uint32_t target_of(const GroupedIndex& index, uint32_t entry, int64_t value,
                                     pcops_fault_flag fault) {
  const int64_t row = pcops_checked_index(value, index.rows, fault);
  if (row < 0) return static_cast<uint32_t>(index.groups * index.rows);
  const uint32_t group = index.groups == 1 ? 0 : entry / static_cast<uint32_t>(index.entries);
  return static_cast<uint32_t>(group * index.rows + row);
}

bool fits_one_wave(int64_t count, const DeviceInfo& device);

// Fills the targets and the order of `inverse`. `pairs` is room for its `count` entries.
pcops_status sort_in_one_wave(pcops_context* ctx, const GroupedIndex& index,
                              const InverseIndex& inverse, int key_bits, uint2* pairs);

}  // namespace pcops
