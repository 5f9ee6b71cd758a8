// Chooses how the features' gradient is summed.
#include "cuda/scatter.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 4;

// Lanes that share a destination with the lane below are summed first, as a padded ball's are.
template <typename R>
__global__ void __launch_bounds__(kThreads)
    add_atomically(const pcops_gather_args a, const pcops_fault_flag fault) {
  const int64_t per_cloud = a.columns * a.neighbors, spans = pcops_ceil_div(per_cloud, kThreads);
  const int64_t tiles = pcops_ceil_div(a.channels, kRows);
  const int lane = threadIdx.x % 32;
  for (int64_t task = blockIdx.x; task < a.batch * tiles * spans; task += gridDim.x) {
    const int64_t tile = task / spans, b = tile / tiles, channel = (tile - b * tiles) * kRows;
    const int64_t entry = (task - tile * spans) * kThreads + threadIdx.x,
                  row = b * a.channels + channel;
    const auto rows = static_cast<int>(pcops_min(kRows, a.channels - channel));
    const auto index = static_cast<int>(
        entry < per_cloud
            ? pcops_checked_index(pcops_index_at(a.idx, b * per_cloud + entry), a.points, fault)
            : -1);
    Pack<R, kRows> terms = {};
    R weight = 1;
    if (index >= 0) {
      const uint32_t column = static_cast<uint32_t>(entry) / static_cast<uint32_t>(a.neighbors);
      terms = read_column<kRows>(static_cast<const R*>(a.grad) + row * a.columns + column,
                                 a.columns, rows);
      if (a.weight != nullptr) weight = static_cast<const R*>(a.weight)[b * per_cloud + entry];
    }
    const bool opens = __shfl_up_sync(kFullWarp, index, 1) != index || lane == 0 || index < 0;
    const unsigned openers = __ballot_sync(kFullWarp, opens);
    const int followers = __clz(__brev(openers >> lane >> 1 | 1U << (31 - lane)));
#pragma unroll
    for (int c = 0; c < kRows; c++) {
      R sum = terms.at[c] * weight;
      for (int step = 1; openers != kFullWarp && step < 32; step *= 2) {
        const R above = __shfl_down_sync(kFullWarp, sum, step);
        if (step <= followers) sum += above;
      }
      if (opens && index >= 0 && c < rows)
        atomicAdd(static_cast<R*>(a.out) + (row + c) * a.points + index, sum);
    }
  }
}

pcops_status clear(pcops_context* ctx, const pcops_gather_args& a) {
  if (a.accumulate) return PCOPS_OK;
  return fill_bytes(ctx, a.out, 0, a.batch * a.channels * a.points * pcops_dtype_size(a.dtype));
}

pcops_status by_atomics(pcops_context* ctx, const pcops_gather_args& a) {
  PCOPS_TRY(clear(ctx, a));
  const int64_t tasks = a.batch * pcops_ceil_div(a.channels, kRows) *
                        pcops_ceil_div(a.columns * a.neighbors, kThreads);
  return with_real(ctx, a.dtype, [&](auto real) {
    return launch(ctx, add_atomically<decltype(real)>, {blocks_for(tasks, 1), kThreads}, a,
                  ctx->fault);
  });
}

}  // namespace

extern "C" pcops_status pcops_gather_backward_cuda(pcops_context* ctx, const pcops_gather_args* a) {
  if (a->columns == 0 || a->neighbors == 0) return clear(ctx, *a);
  const int path =
      knob("S_PATH", scatter::fits_tiles(*a) && (a->points <= 16384 || a->columns <= 4096) ? 0
                     : a->deterministic || a->dtype > PCOPS_F64                            ? 1
                                                                                           : 2);
  if (path == 2 && a->dtype <= PCOPS_F64 && !a->deterministic) return by_atomics(ctx, *a);
  return path == 0 && scatter::fits_tiles(*a) ? scatter::by_tiles(ctx, *a)
                                              : scatter::by_sorting(ctx, *a);
}

}  // namespace pcops
