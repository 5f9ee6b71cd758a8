// Variants: f64
#include "cpu/xcorrvol.h"

static void fill_bands(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const pcops_xcorrvol_args* a = j->a;
  const workspace w = workspace_of(j, worker);
  for (int64_t task = begin; task < end; task++) {
    const band b = band_of(j, task, a->height);
    const int64_t image = j->first_plane / a->channels + b.plane;
    for (int64_t d = 0; d < a->disps; d++) {
      for (int64_t c = 0; c < a->channels; c++) {
        correlate(j, (band){b.plane * a->channels + c, b.y, b.rows}, d, c ? w.terms : w.sums,
                  w.spare);
        FOR_VECTORS(x, c ? b.rows * j->pitch : 0) vadd_to(w.sums + x, vload(w.terms + x));
      }
      for (int64_t y = 0; y < b.rows; y++) {
        const int64_t first = ((image * a->disps + d) * a->height + b.y + y) * a->width;
        store_row(a->volume, a->dtype, first, w.sums + y * j->pitch, a->width);
      }
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_xcorrvol)(pcops_context* ctx, const pcops_xcorrvol_args* a) {
  if (a->channels == 0) {
    memset(a->volume, 0, a->batch * a->disps * a->height * a->width * pcops_dtype_size(a->dtype));
    return PCOPS_OK;
  }
  job j = plan(a);
  const int64_t group = xcorr_group(a->batch, a->channels * j.rows * j.pitch);
  PCOPS_TRY(allocate(ctx, &j, group * a->channels, false));
  for (int64_t first = 0; first < a->batch; first += group) {
    const int64_t images = pcops_min(group, a->batch - first);
    j.first_plane = first * a->channels;
    prepare(ctx, &j, images * a->channels);
    pcops_parallel(ctx, images * pcops_ceil_div(a->height, j.band), 1, fill_bands, &j);
  }
  return PCOPS_OK;
}
