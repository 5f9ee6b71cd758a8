// Warp primitives: shuffles, prefix sums, reductions and a sort. All 32 lanes call them together.
#pragma once

#include "cuda/base/runtime.cuh"

namespace pcops {

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / 32); }

template <typename T>
__device__ T from_lane(T value, int lane) {
  return __shfl_sync(kFullWarp, value, lane);
}

// Tells the compiler that a whole warp holds `value`, which spares the code for divergence.
__device__ inline int uniform(int value) { return __shfl_sync(kFullWarp, value, 0); }

// How many of the lanes below this one have their bit set.
__device__ inline int count_below(unsigned lanes) {
  return __popc(lanes & ((1U << lane_index()) - 1));
}

// The sum of the values of this lane and the lanes below it.
template <typename T>
__device__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T below = __shfl_up_sync(kFullWarp, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

// The sum over each aligned team of kLanes lanes, in a fixed order. Only the team need call it.
template <int kLanes = 32, typename T>
__device__ T warp_sum(T value) {
  const unsigned team = kFullWarp >> (32 - kLanes) << (lane_index() & -kLanes);
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += __shfl_xor_sync(team, value, mask);
  return value;
}

// Reductions of 32-bit integers. From sm_80 on, each is one instruction.
template <typename T, typename Combine>
__device__ T reduce_by_shuffles(T value, Combine combine) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2)
    value = combine(value, __shfl_xor_sync(kFullWarp, value, mask));
  return value;
}

#define PCOPS_REDUCTION(name, combined)                                    \
  template <typename T>                                                    \
  __device__ T reduce_##name(T value) {                                    \
    if constexpr (kCompilingForAmpere) {                                   \
      return __reduce_##name##_sync(kFullWarp, value);                     \
    } else {                                                               \
      return reduce_by_shuffles(value, [](T a, T b) { return combined; }); \
    }                                                                      \
  }
PCOPS_REDUCTION(add, a + b)
PCOPS_REDUCTION(min, min(a, b))
PCOPS_REDUCTION(max, max(a, b))
PCOPS_REDUCTION(or, a | b)
#undef PCOPS_REDUCTION

// The unsigned integer that holds the bits of a T.
template <typename T>
using Bits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

__device__ inline Bits<float> bits_of(float x) { return __float_as_uint(x); }
__device__ inline Bits<double> bits_of(double x) { return __double_as_longlong(x); }
__device__ inline float from_bits(Bits<float> bits) { return __uint_as_float(bits); }
__device__ inline double from_bits(Bits<double> bits) { return __longlong_as_double(bits); }

// The largest of unsigned integers of up to 96 bits. The hardware reduces 32 bits at a time.
template <typename U>
__device__ U warp_max(U value) {
  constexpr int kWords = sizeof(U) == 16 ? 3 : sizeof(U) / 4;
  U top = 0;
  bool tied = true;
#pragma unroll
  for (int shift = 32 * (kWords - 1); shift >= 0; shift -= 32) {
    const auto word = static_cast<unsigned>(value >> shift);
    const unsigned best = reduce_max(tied ? word : 0);
    tied &= word == best;
    top |= U{best} << shift;
  }
  return top;
}

// Bits that order as the numbers do, negative ones included.
template <typename T>
__device__ Bits<T> ordered_bits(T x) {
  constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);
  return x < 0 ? ~bits_of(x) : bits_of(x) | kSign;
}

// The largest and the smallest of floating values, none of which may be NaN.
template <typename T>
__device__ T warp_highest(T value) {
  constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);
  const Bits<T> top = warp_max(ordered_bits(value));
  return from_bits(top & kSign ? top ^ kSign : ~top);
}

template <typename T>
__device__ T warp_lowest(T value) {
  return -warp_highest(-value);
}

// warp_max over a block, with one barrier. `tops` has an element for each warp, and may be used
// again only after another barrier.
template <typename U>
__device__ U block_max(U value, U* tops, int warps) {
  value = warp_max(value);
  if (lane_index() == 0) tops[warp_index()] = value;
  __syncthreads();
  return warp_max(lane_index() < warps ? tops[lane_index()] : U{0});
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
