// How threads share rows: each owns one pack of adjacent channels.
#pragma once

#include <algorithm>

#include "cuda/base/runtime.cuh"

namespace pcops::rows {

constexpr int kThreads = 256;

template <typename T, int N>
__device__ Pack<T, N> pack_at(const void* data, int64_t at) {
  return *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(data) + at);
}

template <typename T, typename From, int N>
__device__ void store_pack(void* data, int64_t at, const From (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int j = 0; j < N; j++) pack.at[j] = static_cast<T>(values[j]);
  *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(data) + at) = pack;
}

// A block is (packs, items), and a grid's y covers the packs of very wide rows.
inline Shape shape_for(int64_t items, int64_t packs) {
  const unsigned across = blocks_for(packs, blocks_for(packs, kThreads)), down = kThreads / across;
  return {{blocks_for(items, down), std::min(blocks_for(packs, across), 65535U)}, {across, down}};
}

// Calls `visit(item, pack)` for this thread's share of a grid made by `shape_for`.
template <typename Visit>
__device__ void each_pack(int64_t items, int64_t packs, Visit visit) {
#pragma unroll 1
  for (int64_t item = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; item < items;
       item += int64_t{gridDim.x} * blockDim.y) {
#pragma unroll 1
    for (int64_t pack = blockIdx.y * blockDim.x + threadIdx.x; pack < packs;
         pack += gridDim.y * blockDim.x) {
      visit(item, pack);
    }
  }
}

// Calls `function(element, width)` with a value of the floating type, and as a constant the widest
// pack that `channels` and `arrays` allow.
template <typename Function>
pcops_status with_packs(pcops_context* ctx, pcops_dtype dtype, int64_t channels,
                        std::initializer_list<const void*> arrays, Function function) {
  return with_floating(ctx, dtype, [&](auto element) {
    constexpr int kPack = 16 / sizeof(element);
    bool packed = channels % kPack == 0;
    for (const void* array : arrays) packed &= aligned(array, 16);
    return packed ? function(element, std::integral_constant<int, kPack>{})
                  : function(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace pcops::rows
