// The correlation volume, in bands of rows.
//
// Variants: f64
#include "cpu/stereo/xcorrvol.h"

#include "cpu/base/pages.h"

static void fill_bands(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const pcops_xcorrvol_args* a = j->a;
  const workspace w = workspace_of(j, worker);
  for (int64_t task = begin; task < end; task++) {
    const band b = band_of(j, task, a->height);
    // With several channels, w.terms holds the totals, and has room for one field.
    const int64_t step = a->channels > 1 ? 1 : FIELDS;
    for (int64_t d = 0; d < a->disps; d += step) {
      const int64_t fields = pcops_min(step, a->disps - d);
      for (int64_t c = 0; c < a->channels; c++) {
        const band plane = {b.plane * a->channels + c, b.y, b.rows};
        sum_products(j, plane, d, fields, w);
        for (int64_t y = 0; y < b.rows; y++) {
          for (int64_t f = 0; f < fields; f++) {
            real *row = correlate(j, plane, y, d, f, w), *total = w.terms + y * j->pitch;
            FOR_VECTORS(x, c > 0 ? a->width : 0) vadd_to(row + x, vload(total + x));
            const int64_t first = voxel_row(j, plane.plane, b.y + y, d + f);
            if (c < a->channels - 1) {
              memcpy(total, row, a->width * sizeof(real));
            } else {
              store_row(a->volume, a->dtype, first, row, 1, a->width);
            }
          }
        }
      }
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_xcorrvol)(pcops_context* ctx, const pcops_xcorrvol_args* a) {
  const int64_t bytes = a->batch * a->disps * a->height * a->width * pcops_dtype_size(a->dtype);
  pcops_prefer_huge_pages(a->volume, bytes);
  if (a->channels == 0) {
    memset(a->volume, 0, bytes);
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
