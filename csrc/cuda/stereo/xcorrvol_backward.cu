// Plans and launches the correlation volume's backward pass.
#include "cuda/stereo/xcorrvol_backward.cuh"

namespace pcops::xcorr {
namespace {

Trails plan_trails(const pcops_context* ctx, const pcops_xcorrvol_args& a, int64_t planes,
                   bool of_pixels) {
  Trails trails = {plan_tiles(ctx, a.block, kFields, of_pixels ? holder_bytes(ctx, a) : 0)};
  Tiling& t = trails.tiling;
  const int padding = of_pixels ? a.block - 1 : 0, tile_rows = of_pixels ? kBreadth : t.length;
  trails.width = of_pixels ? t.length : kBreadth;
  t.across = pcops_ceil_div(a.width + padding, trails.width);
  t.down = pcops_ceil_div(a.height + padding, tile_rows);
  split_disparities(ctx, t, a.disps, planes, 5);
  trails.rows = t.down * tile_rows;
  for (int s = 0; s < 2; s++) trails.wanted[s] = a.grads[s] != nullptr;
  return trails;
}

pcops_status allocate(pcops_context* ctx, Backward& b, pcops_dtype dtype, int64_t planes) {
  PCOPS_TRY(allocate_planes(ctx, b.p, planes, dtype));
  for (int s = 0; s < 2; s++) {
    if (!b.windows.wanted[s]) continue;
    // An entry of a window's trail is a double and a real, and that of a pixel's a double.
    const int64_t bytes = pcops_max(b.windows.size(s, planes) * (dtype == PCOPS_F64 ? 16 : 12),
                                    b.pixels.size(s, planes) * 8);
    const int64_t size = planes * b.p.rows * b.p.sides[s].columns;
    PCOPS_TRY_ALLOCATE(ctx, b.terms.sides[s], size + pcops_ceil_div(bytes, sizeof(double2)));
    b.sums.sides[s] = reinterpret_cast<double*>(b.terms.sides[s] + size);
  }
  return PCOPS_OK;
}

}  // namespace

extern "C" pcops_status pcops_xcorrvol_backward_cuda(pcops_context* ctx,
                                                     const pcops_xcorrvol_args* a) {
  const int64_t total = a->batch * a->channels;
  if (a->disps == 0) {
    for (void* grad : a->grads) {
      if (grad)
        PCOPS_TRY(
            fill_bytes(ctx, grad, 0, total * a->height * a->width * pcops_dtype_size(a->dtype)));
    }
    return PCOPS_OK;
  }
  Planes p;
  PCOPS_TRY(plan_planes(ctx, *a, p));
  const int64_t group = xcorr_group(total, int64_t{p.rows} * p.sides[1].columns);
  Backward b = {p, plan_trails(ctx, *a, group, false), plan_trails(ctx, *a, group, true)};
  PCOPS_TRY(allocate(ctx, b, a->dtype, group));
  for (; b.p.first < total; b.p.first += group) {
    const int64_t planes = pcops_min(group, total - b.p.first);
    PCOPS_TRY(prepare_planes(ctx, *a, b.p, planes));
    PCOPS_TRY(differentiate_windows(ctx, *a, b, planes));
    PCOPS_TRY(differentiate_pixels(ctx, *a, b, planes));
  }
  return PCOPS_OK;
}

}  // namespace pcops::xcorr
