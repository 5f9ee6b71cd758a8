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

int64_t output_bytes(const pcops_gather_args& a) {
  return a.batch * a.channels * a.points * pcops_dtype_size(a.dtype);
}

pcops_status clear(pcops_context* ctx, const pcops_gather_args& a) {
  if (a.accumulate) return PCOPS_OK;
  return fill_bytes(ctx, a.out, 0, output_bytes(a));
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

using Path = pcops_status (*)(pcops_context*, const pcops_gather_args&);

// The costs are microseconds on an H100, beyond one pass over the output. Only their order counts.
Path fastest_path(const DeviceInfo& device, const pcops_gather_args& a) {
  const auto entries = static_cast<double>(a.batch * a.columns * a.neighbors);
  const double terms = entries * static_cast<double>(a.channels);
  const double sorting = 45 + 45e-6 * entries + 10e-6 * terms;
  const int64_t steps = scatter::tile_steps(device, a);
  const double tiles = steps < 0 ? INFINITY : 7 + 1.8 * static_cast<double>(steps);
  // Half types would round every partial sum. An output that outgrows the cache is passed thrice.
  if (!a.deterministic && (a.dtype == PCOPS_F32 || a.dtype == PCOPS_F64)) {
    const auto bytes = static_cast<double>(output_bytes(a));
    const double atomics = 8 + 12e-6 * terms + (bytes > 32e6 ? bytes / 1.5e6 : 0);
    if (atomics < fmin(tiles, sorting)) return by_atomics;
  }
  return tiles <= sorting ? scatter::by_tiles : scatter::by_sorting;
}

}  // namespace

extern "C" pcops_status pcops_gather_backward_cuda(pcops_context* ctx, const pcops_gather_args* a) {
  if (a->columns == 0 || a->neighbors == 0) return clear(ctx, *a);
  if (int k = knob("S_PATH", -1); k >= 0) return (k == 0 ? scatter::by_tiles : k == 1 ? scatter::by_sorting : by_atomics)(ctx, *a);
  return fastest_path(device_info(ctx), *a)(ctx, *a);
}

}  // namespace pcops
