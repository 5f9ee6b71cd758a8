#include "common/extrude.h"
#include "cuda/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksPerThread = 4;

// The volume is one flat array, written once in packs of N. A pack may straddle columns.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) fill_volume(const pcops_extrude_args a) {
  constexpr int kTile = kThreads * kPacksPerThread * N;
  const auto* labels = static_cast<const T*>(a.in);
  const auto depth = static_cast<uint32_t>(a.depth);
  const int64_t voxels = a.pixels * a.depth;
  for (int64_t tile = int64_t{blockIdx.x} * kTile; tile < voxels;
       tile += int64_t{gridDim.x} * kTile) {
    const int64_t first_pixel = tile / depth;
    const auto first_level = static_cast<uint32_t>(tile - first_pixel * depth);
#pragma unroll
    for (int i = 0; i < kPacksPerThread; i++) {
      const uint32_t offset = (i * kThreads + threadIdx.x) * N;
      const int64_t left = voxels - tile - offset;
      if (left <= 0) break;
      int64_t pixel = first_pixel + (first_level + offset) / depth;
      uint32_t z = (first_level + offset) % depth;
      auto levels = static_cast<uint32_t>(extrude_levels(&a, pixel));
      T label = labels[pixel];
      T* out = static_cast<T*>(a.out) + tile + offset;
      if (z + N <= depth) {
        Pack<T, N> pack;
#pragma unroll
        for (int j = 0; j < N; j++) pack.at[j] = z + j < levels ? label : T{0};
        *reinterpret_cast<Pack<T, N>*>(out) = pack;
        continue;
      }
#pragma unroll 1
      for (int j = 0; j < N && j < left; j++, z++) {
        if (z == depth) {
          z = 0;
          levels = static_cast<uint32_t>(extrude_levels(&a, ++pixel));
          label = labels[pixel];
        }
        out[j] = z < levels ? label : T{0};
      }
    }
  }
}

template <typename T, int N>
pcops_status launch_fill(pcops_context* ctx, const pcops_extrude_args& a) {
  const unsigned blocks = blocks_for(a.pixels * a.depth, kThreads * kPacksPerThread * N);
  return launch(ctx, fill_volume<T, N>, {blocks, kThreads}, a);
}

constexpr int kColumnLanes = 8;

// A few lanes share a column and read only its filled levels.
template <typename T>
__global__ void __launch_bounds__(kThreads) sum_columns(const pcops_extrude_args a) {
  const int lane = threadIdx.x % kColumnLanes;
  const unsigned mates = 0xffU << (threadIdx.x % 32 - lane);
  for (int64_t pixel = thread_index() / kColumnLanes; pixel < a.pixels;
       pixel += thread_count() / kColumnLanes) {
    const T* column = static_cast<const T*>(a.in) + pixel * a.depth;
    const int64_t levels = extrude_levels(&a, pixel);
    Real<T> sum = 0;
#pragma unroll 4
    for (int64_t z = lane; z < levels; z += kColumnLanes) sum += static_cast<Real<T>>(column[z]);
    for (int step = kColumnLanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(mates, sum, step);
    if (lane == 0) static_cast<T*>(a.out)[pixel] = static_cast<T>(sum);
  }
}

}  // namespace

extern "C" pcops_status pcops_extrude_cuda(pcops_context* ctx, const pcops_extrude_args* a) {
  return with_bits(a->dtype, [&](auto bits) {
    using T = decltype(bits);
    return aligned(a->out, 16) ? launch_fill<T, 16 / sizeof(T)>(ctx, *a)
                               : launch_fill<T, 1>(ctx, *a);
  });
}

extern "C" pcops_status pcops_extrude_backward_cuda(pcops_context* ctx,
                                                    const pcops_extrude_args* a) {
  return with_floating(ctx, a->dtype, [&](auto element) {
    const unsigned blocks = blocks_for(a->pixels, kThreads / kColumnLanes);
    return launch(ctx, sum_columns<decltype(element)>, {blocks, kThreads}, *a);
  });
}

}  // namespace pcops
