// Exchanges between the lanes of a whole warp.
#pragma once

#include "cuda/base/runtime.cuh"

namespace pcops {

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }

template <typename T>
__device__ T from_lane(T value, int lane) {
  return __shfl_sync(kFullWarp, value, lane);
}

// How many of the lanes below this one have their bit set.
__device__ inline int count_below(unsigned lanes) {
  return __popc(lanes & ((1U << lane_index()) - 1));
}

__device__ inline float lowest_in_warp(float x) {
  // Flipping the magnitude of a negative float makes its bits order as it does.
  const auto flip = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  return __int_as_float(flip(__reduce_min_sync(kFullWarp, flip(__float_as_int(x)))));
}

__device__ inline double lowest_in_warp(double x) {
  for (int mask = 16; mask > 0; mask /= 2) x = fmin(x, __shfl_xor_sync(kFullWarp, x, mask));
  return x;
}

// Pairs each lane with `lane ^ mask`, and gives the lower entry to the one without `upper_bit`.
template <typename Entry>
__device__ Entry order_pairs(Entry mine, int mask, int upper_bit) {
  const Entry other = from_lane(mine, lane_index() ^ mask);
  return (other < mine) == ((lane_index() & upper_bit) == 0) ? other : mine;
}

// Sorts each run of `size` lanes that rises and then falls.
template <typename Entry>
__device__ Entry sort_bitonic_lanes(Entry mine, int size) {
#pragma unroll
  for (int stride = size / 2; stride > 0; stride /= 2) mine = order_pairs(mine, stride, stride);
  return mine;
}

template <typename Entry>
__device__ Entry sort_lanes(Entry mine) {
#pragma unroll
  for (int size = 2; size <= 32; size *= 2) {
    mine = sort_bitonic_lanes(order_pairs(mine, size - 1, size / 2), size / 2);
  }
  return mine;
}

}  // namespace pcops
