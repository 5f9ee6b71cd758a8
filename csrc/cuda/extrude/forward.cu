// Extrusion: fills each column with wide streaming stores.
#include "common/extrude/columns.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 128;
constexpr int kPacksPerLane = 2;
constexpr int64_t kSpanPixels = 1 << 17;
constexpr int kSectorBytes = 32;

// Levels z to z + N - 1 of a column. All but one pack of a column are uniform.
template <typename T, int N>
__device__ Pack<T, N> column_pack(T label, uint32_t levels, uint32_t z) {
  Pack<T, N> pack;
  const T uniform = z < levels ? label : T{0};
#pragma unroll
  for (int j = 0; j < N; j++) pack.at[j] = uniform;
  if (z < levels && levels < z + N) {
#pragma unroll
    for (int j = 1; j < N; j++) pack.at[j] = z + j < levels ? label : T{0};
  }
  return pack;
}

// DRAM has to switch from writing to reading for each load amid the stores, which costs 3% if every
// column reads its own pixel. So the first threads of a span fetch the next span's pixels in one
// burst, and streaming stores leave those in the cache.
__device__ void prefetch(const void* array, int64_t size, int64_t pixels, int64_t span,
                         int64_t thread) {
  const int64_t byte = span * kSpanPixels * size + thread * kSectorBytes;
  if (thread * kSectorBytes < kSpanPixels * size && byte < pixels * size) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(array) + byte));
  }
}

// 2^lane_bits threads write a column once: 16 bytes at a time between its unaligned ends.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    fill_columns(const pcops_extrude_args a, int lane_bits) {
  constexpr uint32_t N = 16 / sizeof(T);
  const uint32_t lanes = 1U << lane_bits;
  const auto depth = static_cast<uint32_t>(a.depth);
  for (int64_t at = thread_index(); at >> lane_bits < a.pixels; at += thread_count()) {
    const int64_t pixel = at >> lane_bits;
    const uint32_t lane = static_cast<uint32_t>(at) & (lanes - 1);
    if (const int64_t thread = at & ((kSpanPixels << lane_bits) - 1);
        thread < kSpanPixels * static_cast<int64_t>(sizeof(uint64_t)) / kSectorBytes) {
      const int64_t next = pixel / kSpanPixels + 1;
      prefetch(a.in, sizeof(T), a.pixels, next, thread);
      prefetch(a.heights, pcops_dtype_size(a.height_dtype), a.pixels, next, thread);
    }
    const auto levels = static_cast<uint32_t>(extrude_levels(&a, pixel));
    const T label = static_cast<const T*>(a.in)[pixel];
    T* column = static_cast<T*>(a.out) + pixel * a.depth;
    const auto to_aligned = static_cast<uint32_t>(-reinterpret_cast<uintptr_t>(column) % 16);
    const uint32_t head = min(to_aligned / static_cast<uint32_t>(sizeof(T)), depth);
    const uint32_t body = (depth - head) / N * N;
    for (uint32_t z = head + lane * N; z < head + body; z += lanes * N) {
      store_streaming(reinterpret_cast<Pack<T, N>*>(column + z),
                      column_pack<T, N>(label, levels, z));
    }
    for (uint32_t i = lane; i < depth - body; i += lanes) {
      const uint32_t z = i < head ? i : i + body;
      column[z] = z < levels ? label : T{0};
    }
  }
}

// Enough lanes that a store covers whole cache lines, then a few packs for each.
int choose_lane_bits(int64_t packs) {
  int bits = 0;
  while ((2 << bits) <= (bits < 3 ? packs : packs / kPacksPerLane)) bits++;
  return bits;
}

}  // namespace

extern "C" pcops_status pcops_extrude_cuda(pcops_context* ctx, const pcops_extrude_args* a) {
  return with_bits(a->dtype, [&](auto bits) {
    const int lane_bits = choose_lane_bits(a->depth * sizeof bits / 16);
    return launch(ctx, fill_columns<decltype(bits)>,
                  {blocks_for(a->pixels << lane_bits, kThreads), kThreads}, *a, lane_bits);
  });
}

}  // namespace pcops
