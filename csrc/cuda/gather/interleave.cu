// Interleaves the channels of long rows, so that a point's values share a sector.
#include "cuda/gather/interleave.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

// Two threads share a sector, so that a warp's stores are contiguous.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    interleave_rows(const T* __restrict__ rows, int64_t batch, int64_t channels, int64_t length,
                    Pack<T>* __restrict__ halves) {
  constexpr int kHalf = kSlab<T> / 2;
  const int64_t half = thread_index(), n = half >> 1;
  const int skipped = threadIdx.x % 2 * kHalf;
  if (n >= length) return;
  each_slab<kSlab<T>>(batch, channels, [&](const Slab& slab) {
    halves[2 * slab.number * length + half] = read_column<kHalf>(
        rows + (slab.row + skipped) * length + n, length, slab.channels - skipped);
  });
}

}  // namespace

pcops_status interleave(pcops_context* ctx, pcops_dtype dtype, const void* rows, int64_t batch,
                        int64_t channels, int64_t length, const void** slabs) {
  return with_floating_bits(ctx, dtype, [&](auto element) {
    using T = decltype(element);
    Pack<T>* halves = nullptr;
    PCOPS_TRY_ALLOCATE(ctx, halves, 2 * batch * pcops_ceil_div(channels, kSlab<T>) * length);
    *slabs = halves;
    const dim3 grid = slab_grid(blocks_for(2 * length, kThreads), batch, channels, kSlab<T>);
    return launch(ctx, interleave_rows<T>, {grid, kThreads}, static_cast<const T*>(rows), batch,
                  channels, length, halves);
  });
}

}  // namespace pcops
