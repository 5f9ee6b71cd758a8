// The features' gradient for any size: inverts the whole index, and sums each point's terms.
#include "cuda/base/invert_index.cuh"
#include "cuda/gather/backward.cuh"

namespace pcops::scatter {
namespace {

constexpr int kRun = 4, kThreads = kTile / kRun;

// `list` holds the entries of `clouds` clouds from `first_cloud` on. `slabs` is the interleaved
// gradient, or null.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    sum_sorted(const pcops_gather_args a, const Windows windows, const InverseIndex list,
               int64_t first_cloud, int64_t clouds, const T* slabs) {
  using Column = Pack<T, kChannels<T>>;
  using Term = Sum<Real<T>>;
  __shared__ int bounds[2];
  const auto k = static_cast<uint32_t>(a.neighbors);
  const auto* weights = static_cast<const Real<T>*>(a.weight);
  for (int64_t block = blockIdx.x; block < windows.blocks(clouds); block += gridDim.x) {
    const Window<T, kThreads> window(a, windows, windows.blocks(first_cloud) + block);
    const auto origin = static_cast<uint32_t>((window.b - first_cloud) * a.points + window.first);
    const auto first_entry = static_cast<int32_t>((window.b - first_cloud) * a.columns * k);
    const int64_t channel = window.row - window.b * a.channels;
    const int64_t slab = window.b * pcops_ceil_div(a.channels, kSlab<T>) + channel / kSlab<T>;
    const T* grad = slabs != nullptr ? slabs + slab * a.columns * kSlab<T> + channel % kSlab<T>
                                     : static_cast<const T*>(a.grad) + window.row * a.columns;
    if (const int warp = warp_index(); warp < 2) {
      const int bound = list.search_by_warp(origin + warp * window.length);
      if (lane_index() == 0) bounds[warp] = bound;
    }
    window.open(a);
    __syncthreads();
    const int end = bounds[1];
    // Loaded a tile ahead, since a much-used index gives one block many tiles in a row.
    uint32_t next_keys[kRun], next_entries[kRun];
    const auto load = [&](int64_t tile) {
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        const int64_t place = tile + threadIdx.x * kRun + i;
        next_keys[i] = place < end ? list.targets[place] : origin + window.length;
        next_entries[i] = place < end ? list.order[place] - first_entry : 0;
      }
    };
    load(bounds[0]);
    for (int64_t tile = bounds[0]; tile < end; tile += kTile) {
      int keys[kRun];
      uint32_t entries[kRun];
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        keys[i] = static_cast<int>(next_keys[i] - origin);
        entries[i] = next_entries[i];
      }
      load(tile + kTile);
      Term terms[kRun] = {};
      if (keys[0] < window.length) {
#pragma unroll
        for (int i = 0; i < kRun; i++) {
          const int64_t m = entries[i] / k;
          terms[i] = Term::of(
              slabs != nullptr ? *reinterpret_cast<const Column*>(grad + m * kSlab<T>)
                               : read_column<kChannels<T>>(grad + m, a.columns, window.channels));
        }
#pragma unroll
        for (int i = 0; i < kRun; i++) {
          if (weights != nullptr) terms[i] *= weights[window.b * a.columns * k + entries[i]];
        }
      }
      sum_runs(keys, terms, window.length);
      window.add(keys, terms);
      __syncthreads();
    }
    window.store(a);
    __syncthreads();
  }
}

}  // namespace

pcops_status by_sorting(pcops_context* ctx, const pcops_gather_args& a) {
  const int64_t per_cloud = a.columns * a.neighbors;
  const int64_t together =
      pcops_min(a.batch, pcops_min(INT32_MAX / per_cloud, UINT32_MAX / a.points));
  // On average a window has a little under two tiles of terms.
  const Windows windows = cut_points(
      a, pcops_clamp(a.points * 3800 / per_cloud, 1, max_window(device_info(ctx).ampere)));
  const void* slabs = nullptr;
  // A point's terms lie all over a long row of the gradient.
  if (a.channels >= 3 && a.columns >= 1 << 15) {
    PCOPS_TRY(interleave(ctx, a.dtype, a.grad, a.batch, a.channels, a.columns, &slabs));
  }

  InverseIndex sorted;
  for (int64_t first = 0; first < a.batch; first += together) {
    const int64_t clouds = pcops_min(together, a.batch - first);
    const pcops_indices idx = {
        static_cast<const char*>(a.idx.data) + first * per_cloud * pcops_dtype_size(a.idx.dtype),
        a.idx.dtype};
    PCOPS_TRY(invert_index(ctx, {idx, clouds, per_cloud, a.points}, false, &sorted));
    PCOPS_TRY(with_floating(ctx, a.dtype, [&](auto element) {
      const Shape shape = {blocks_for(windows.blocks(clouds), 1), kThreads,
                           windows.length * size_t{16}};
      using T = decltype(element);
      return launch(ctx, sum_sorted<T>, shape, a, windows, sorted, first, clouds,
                    static_cast<const T*>(slabs));
    }));
  }
  return PCOPS_OK;
}

}  // namespace pcops::scatter
