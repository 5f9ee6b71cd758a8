// Inverts an index: lists, for each target row, the entries that name it, as in a CSR matrix.
// Summing a row's entries in that order makes a scatter-add repeatable.
#pragma once

#include "cuda/base/warp.cuh"

namespace pcops {

// An index (groups, entries), whose values are -1 or name one of their own group's `rows` rows.
// groups * entries is below 2^31, and groups * rows below 2^32.
struct GroupedIndex {
  pcops_indices idx;
  int64_t groups, entries, rows;
};

// The entries in ascending order of target, and within a target of their own position. Both count
// through all groups. Entries that name no row come last, under the target groups * rows.
struct InverseIndex {
  int count = 0;
  uint32_t* targets = nullptr;  // (count)
  int32_t* order = nullptr;     // (count)
  int32_t* starts = nullptr;    // (groups * rows + 1): `search` of every target, if asked for

  // The first place whose target is not below `target`.
  __device__ int search(uint32_t target) const {
    unsigned low = 0, high = count;
    while (low < high) {
      const unsigned middle = (low + high) / 2;
      if (targets[middle] < target) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return static_cast<int>(low);
  }

  // The same for a whole warp with one target, which probes 32 places at a time.
  __device__ int search_by_warp(uint32_t target) const {
    int64_t low = 0, high = count;
    while (low < high) {
      const int64_t step = (high - low + 31) / 32, probe = low + (lane_index() + 1) * step - 1;
      low += step * __popc(__ballot_sync(kFullWarp, probe < high && targets[probe] < target));
      high = pcops_min(high, low + step - 1);
    }
    return static_cast<int>(low);
  }
};

// A value out of range is a fault. `with_starts` costs a launch. If `inverse` holds an earlier
// result, for an index no smaller, its scratch is used again.
pcops_status invert_index(pcops_context* ctx, const GroupedIndex& index, bool with_starts,
                          InverseIndex* inverse);

}  // namespace pcops
