// A read at an index fetches a 32-byte sector, however little of it is used. Rows that are read
// often, but are too long for shared memory, are therefore first interleaved: a slab of channels
// then has one sector for each point.
#pragma once

#include "cuda/base/runtime.cuh"

namespace pcops {

constexpr int kSectorBytes = 32;

template <typename T>
constexpr int kSlab = kSectorBytes / sizeof(T);

// One column of `channels` rows that lie `stride` apart, zero in the rest of the pack.
template <int N, typename T>
__device__ __forceinline__ Pack<T, N> read_column(const T* column, int64_t stride, int channels) {
  Pack<T, N> pack;
#pragma unroll
  for (int c = 0; c < N; c++) pack.at[c] = c < channels ? column[c * stride] : T{};
  return pack;
}

// Some neighbouring channels of one cloud. `number` and `row` count through the whole batch.
struct Slab {
  int64_t b, number, row;
  int channels;
};

// Blocks that run together share a slab, which so stays in the cache.
inline dim3 slab_grid(unsigned blocks_per_slab, int64_t batch, int64_t channels, int width) {
  const auto limited = [](int64_t size) { return static_cast<unsigned>(pcops_min(size, 65535)); };
  return {blocks_per_slab, limited(pcops_ceil_div(channels, width)), limited(batch)};
}

// Calls `visit(slab)` for this block's share of a slab_grid: nearly always once.
template <int kWidth, typename Visit>
__device__ __forceinline__ void each_slab(int64_t batch, int64_t channels, Visit visit) {
  const int64_t slabs = static_cast<uint64_t>(channels + kWidth - 1) / kWidth;
#pragma unroll 1
  for (int64_t b = blockIdx.z; b < batch; b += gridDim.z) {
#pragma unroll 1
    for (int64_t slab = blockIdx.y; slab < slabs; slab += gridDim.y) {
      const auto width = static_cast<int>(pcops_min(kWidth, channels - slab * kWidth));
      visit(Slab{b, b * slabs + slab, b * channels + slab * kWidth, width});
    }
  }
}

// Copies `rows` (batch, channels, length) into new scratch (batch, slabs, length, kSlab), with
// zeros for the channels that the last slab lacks.
pcops_status interleave(pcops_context* ctx, pcops_dtype dtype, const void* rows, int64_t batch,
                        int64_t channels, int64_t length, const void** slabs);

// For kernels that only move floating elements: an unsigned integer of the same size.
template <typename Function>
pcops_status with_floating_bits(pcops_context* ctx, pcops_dtype dtype, Function function) {
  return with_floating(ctx, dtype, [&](auto element) {
    using Wide = std::conditional_t<sizeof element == 4, uint32_t, uint64_t>;
    return function(std::conditional_t<sizeof element == 2, uint16_t, Wide>{});
  });
}

}  // namespace pcops
