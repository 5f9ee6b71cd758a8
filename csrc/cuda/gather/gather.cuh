// What the gather kernels share: a block serves a few channels of one cloud, for a span of columns.
#pragma once

#include "cuda/base/warp.cuh"
#include "cuda/gather/choose.cuh"
#include "cuda/gather/interleave.cuh"
#include "pcops/gather.h"

namespace pcops {

constexpr int kMaxThreads = 1024;

// An index as it was loaded. Nothing is computed from it until `checked`, so a kernel can load it
// well ahead and work on meanwhile.
struct LoadedIndex {
  int2 words = {-1, -1};

  __device__ __forceinline__ void load(pcops_indices idx, int64_t i) {
    if (idx.dtype == PCOPS_I64) {
      words = __ldg(static_cast<const int2*>(idx.data) + i);
    } else {
      words.x = __ldg(static_cast<const int*>(idx.data) + i);
    }
  }

  // As pcops_checked_index, but with no branch: a fault only sets `bad`.
  __device__ __forceinline__ int checked(pcops_indices idx, int points, bool& bad) const {
    const int high = idx.dtype == PCOPS_I64 ? words.y : words.x >> 31;
    const bool inside = high == 0 && static_cast<unsigned>(words.x) < static_cast<unsigned>(points);
    bad |= !inside && (high & words.x) != -1;
    return inside ? words.x : -1;
  }
};

struct Spans {
  int64_t count, length;
};

// Cuts the columns so that `tiles` x spans blocks, `resident` at a time, finish soonest, given that
// each block first spends as long on staging as on `setup` columns.
inline Spans cut_columns(int64_t columns, int64_t tiles, int64_t resident, int64_t setup) {
  Spans best{};
  int64_t least = INT64_MAX;
  for (int waves = 1; waves <= 4; waves++) {
    const int64_t wanted = pcops_max(waves * resident / tiles, 1);
    const int64_t length = pcops_round_up(pcops_ceil_div(columns, wanted), 128);
    const int64_t count = pcops_ceil_div(columns, length);
    const int64_t cost = pcops_ceil_div(tiles * count, resident) * (setup + length);
    if (cost < least) least = cost, best = {count, length};
  }
  return best;
}

// How the work is shared out: spans of columns fastest, then slices of the channels, then clouds.
struct Plan {
  int width;  // the channels that a block takes at a time
  int64_t slices;
  Spans spans;

  __host__ __device__ int64_t tasks(const pcops_gather_args& a) const {
    return a.batch * slices * spans.count;
  }
};

struct Task {
  int64_t b, slice;
  unsigned first, end;

  __device__ Task(const pcops_gather_args& a, const Plan& plan, int64_t number) {
    const int64_t tile = number / plan.spans.count;
    b = tile / plan.slices;
    slice = tile - b * plan.slices;
    first = static_cast<unsigned>((number - tile * plan.spans.count) * plan.spans.length);
    end = static_cast<unsigned>(pcops_min(first + plan.spans.length, a.columns));
  }
};

// The fewer blocks fit in a multiprocessor's shared memory, the more threads each needs.
inline unsigned threads_for(const DeviceInfo& device, int64_t shared) {
  if (shared <= 16 * 1024) return 256;
  return 2 * (shared + 1024) <= device.shared_bytes ? 512 : kMaxThreads;
}

// How many blocks the device holds at once, if each has `shared` bytes and 64 registers a thread.
inline int64_t resident_blocks(const DeviceInfo& device, int threads, int64_t shared) {
  return device.multiprocessors *
         pcops_clamp(device.shared_bytes / (shared + 1024), 1, kMaxThreads / threads);
}

pcops_status interpolate(pcops_context* ctx, const pcops_gather_args& a);

}  // namespace pcops
