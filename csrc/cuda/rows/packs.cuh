// How threads share rows: each owns one pack of adjacent channels.
#pragma once

#include <algorithm>

#include "cuda/base/runtime.cuh"

namespace pcops::rows {

// A block lasts as long as its longest segment, so small ones leave fewer threads idle.
constexpr int kThreads = 128;

// Unless kAligned, a pack may start at any element, and moves an element at a time.
template <typename T, int N, bool kAligned = true>
__device__ Pack<T, N> pack_at(const void* data, int64_t at) {
  const T* from = static_cast<const T*>(data) + at;
  Pack<T, N> pack;
  if constexpr (kAligned) {
    pack = *reinterpret_cast<const Pack<T, N>*>(from);
  } else {
#pragma unroll
    for (int j = 0; j < N; j++) pack.at[j] = from[j];
  }
  return pack;
}

template <typename T, bool kAligned = true, typename From, int N>
__device__ void store_pack(void* data, int64_t at, const From (&values)[N]) {
  T* to = static_cast<T*>(data) + at;
  Pack<T, N> pack;
#pragma unroll
  for (int j = 0; j < N; j++) (kAligned ? pack.at[j] : to[j]) = static_cast<T>(values[j]);
  if constexpr (kAligned) *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// If N does not divide the channels, the last pack overlaps the one before. Both threads then store
// the same values there.
template <int N>
__host__ __device__ int64_t pack_count(int64_t channels) {
  return static_cast<uint64_t>(channels + N - 1) / N;
}

template <int N>
__device__ uint32_t first_channel(uint32_t pack, uint32_t channels) {
  return N == 1 ? pack : min(pack * N, channels - N);
}

// A block is (packs, items), and a grid's y and z cover the packs of very wide rows.
inline Shape shape_for(int64_t items, int64_t packs) {
  const unsigned across = blocks_for(packs, blocks_for(packs, kThreads)), down = kThreads / across;
  const unsigned tiles = blocks_for(packs, across), layers = blocks_for(tiles, 65535);
  const auto blocks = static_cast<unsigned>(pcops_max(pcops_ceil_div(items, down), 1));
  return {{blocks, blocks_for(tiles, layers), layers}, {across, down}};
}

// Calls `visit(item, pack)` if this thread of a grid made by `shape_for` has one.
template <typename Visit>
__device__ void own_pack(uint32_t items, uint32_t packs, Visit visit) {
  const uint32_t item = blockIdx.x * blockDim.y + threadIdx.y;
  const uint32_t pack = (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x;
  if (item < items && pack < packs) visit(item, pack);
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
