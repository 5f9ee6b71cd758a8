// What the gather kernels share: a block serves a few channels of one cloud, for a span of columns.
#pragma once
#include <cstdlib>
#include "cuda/runtime.cuh"
#include "pcops/gather.h"

namespace pcops {
inline int knob(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}

// One column of `channels` rows that lie `stride` apart, zero in the rest of the pack.
template <int N, typename T>
__device__ __forceinline__ Pack<T, N> read_column(const T* column, int64_t stride, int channels) {
  Pack<T, N> pack;
#pragma unroll
  for (int c = 0; c < N; c++) pack.at[c] = c < channels ? column[c * stride] : T{};
  return pack;
}

// Below this many reads for each point, copying whole rows into shared memory costs more than
// fetching a sector for each read.
inline bool staging_pays(const pcops_gather_args& a) {
  return a.points > 0 && 4 * a.columns * a.neighbors >= a.points;
}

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

// How many blocks the device holds at once, if each has `shared` bytes and 64 registers a thread.
inline int64_t resident_blocks(const DeviceInfo& device, int threads, int64_t shared) {
  return device.multiprocessors *
         pcops_clamp(device.shared_bytes / (shared + 1024), 1, 1024 / threads);
}

pcops_status interpolate(pcops_context* ctx, const pcops_gather_args& a);

}  // namespace pcops
