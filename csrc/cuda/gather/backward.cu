// Chooses how the features' gradient is summed.
#include "cuda/gather/backward.cuh"

namespace pcops {
namespace {

using Path = pcops_status (*)(pcops_context*, const pcops_gather_args&);

// The costs are microseconds on an H100, beyond one pass over the output. Only their order counts.
Path fastest_path(const DeviceInfo& device, const pcops_gather_args& a) {
  const auto entries = static_cast<double>(a.batch * a.columns * a.neighbors);
  const double terms = entries * static_cast<double>(a.channels);
  const double sorting = 45 + 45e-6 * entries + 6e-6 * terms;
  const int64_t steps = scatter::tile_steps(device, a);
  const double tiles = steps < 0 ? INFINITY : 7 + 1.8 * static_cast<double>(steps);
  if (!a.deterministic) {
    const bool wide = a.dtype == PCOPS_F32 || a.dtype == PCOPS_F64;
    if (a.accumulate && wide && a.weight == nullptr && !staging_pays(a)) return scatter::in_place;
    const auto slabs = static_cast<double>(pcops_ceil_div(a.channels, scatter::kAtomicWidth));
    const double sums = slabs * static_cast<double>(a.batch * a.points);
    const double atomics = 12 + 16e-6 * slabs * entries + 35e-6 * sums;
    if (atomics < fmin(tiles, sorting)) return scatter::by_atomics;
  }
  return tiles <= sorting ? scatter::by_tiles : scatter::by_sorting;
}

}  // namespace

extern "C" pcops_status pcops_gather_backward_cuda(pcops_context* ctx, const pcops_gather_args* a) {
  if (a->columns == 0 || a->neighbors == 0) {
    const size_t bytes = a->batch * a->channels * a->points * pcops_dtype_size(a->dtype);
    return a->accumulate ? PCOPS_OK : fill_bytes(ctx, a->out, 0, bytes);
  }
  return fastest_path(device_info(ctx), *a)(ctx, *a);
}

}  // namespace pcops
