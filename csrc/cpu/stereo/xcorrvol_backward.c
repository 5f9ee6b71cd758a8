// The gradients of the correlation volume, by the sums of common/stereo/xcorrvol.h.
//
// Variants: f64
#include "cpu/stereo/xcorrvol.h"

// Sets `to` to the weights `a` of one row of pairs, followed by zeros up to a whole vector.
static void weigh_row(const job* j, real* to, int64_t plane, int64_t y, int64_t d) {
  const pcops_xcorrvol_args* a = j->a;
  const int64_t width = a->width;
  const real* left = j->sides[0].norm + row_at(j, 0, plane, y, d);
  const real* right = j->sides[1].norm + row_at(j, 1, plane, y, d);
  load_row(to, a->volume, a->dtype, voxel_row(j, plane, y, d), width);
  FOR_VECTORS(x, width)
  vstore(to + x,
         over_norms(vload(to + x), vload(left + x) * vload(right + x), a->dtype == PCOPS_F64));
  fill_row(to + width, 0, LANES);
}

// Adds a row of pairs to the slopes and offsets of side `s`.
static void add_pairs(const job* j, int s, const int64_t* at, const real* weights,
                      const real* row) {
  const side own = j->sides[s], other = j->sides[1 - s];
  const int64_t here = at[s], there = at[1 - s], width = j->a->width;
  FOR_VECTORS(x, width) {
    const vreal weight = vload(weights + x);
    const vreal norms = vload(own.norm + here + x) * vload(other.norm + there + x);
    vadd_to(own.slope + here + x, weight * vload(row + x) * norms);
    vadd_to(own.offset + here + x, -weight * vload(other.mean + there + x));
  }
}

static void differentiate_windows(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const workspace w = workspace_of(j, worker);
  for (int64_t task = begin; task < end; task++) {
    const band b = band_of(j, task, j->a->height);
    for (const side* image = j->sides; image < j->sides + 2; image++) {
      if (!image->grad) continue;
      const int64_t first = (b.plane * j->rows + b.y) * image->pitch;
      fill_row(image->slope + first, 0, b.rows * image->pitch);
      fill_row(image->offset + first, 0, b.rows * image->pitch);
    }
    for (int64_t d = 0; d < j->a->disps; d += FIELDS) {
      const int64_t fields = pcops_min(FIELDS, j->a->disps - d);
      sum_products(j, b, d, fields, w);
      for (int64_t y = 0; y < b.rows; y++) {
        for (int64_t f = 0; f < fields; f++) {
          const int64_t at[2] = {row_at(j, 0, b.plane, b.y + y, d + f),
                                 row_at(j, 1, b.plane, b.y + y, d + f)};
          const real* row = correlate(j, b, y, d, f, w);
          weigh_row(j, w.grad, b.plane, b.y + y, d + f);
          for (int s = 0; s < 2; s++) {
            if (j->sides[s].grad) add_pairs(j, s, at, w.grad, row);
          }
        }
      }
    }
    for (const side* image = j->sides; image < j->sides + 2; image++) {
      for (int64_t y = b.y; image->grad && y < b.y + b.rows; y++) {
        const int64_t first = (b.plane * j->rows + y) * image->pitch;
        for (int64_t i = first; i < first + j->a->width + image->margin; i++) {
          image->slope[i] = xcorr_slope(image->slope[i], image->norm[i]);
          image->offset[i] += image->slope[i] * image->mean[i];
        }
      }
    }
  }
}

// Sets w.sums, for each padded pixel of a band, to the sum over the windows that hold it. A row
// has `n` windows, whose values are in `field` or, if that is NULL, are the weights at `d`.
static void sum_holders(const job* j, band b, const real* field, int64_t field_pitch, int64_t n,
                        int64_t d, workspace w) {
  const int64_t k = j->a->block, columns = n + 2 * (k - 1);
  for (int64_t i = 0; i < b.rows + k - 1; i++) {
    const int64_t y = b.y - (k - 1) + i, filled = y >= 0 && y < j->a->height ? n : 0;
    real* row = w.terms + i * j->pitch;
    if (filled && field) {
      memcpy(row + k - 1, field + (b.plane * j->rows + y) * field_pitch, n * sizeof(real));
    } else if (filled) {
      weigh_row(j, row + k - 1, b.plane, y, d);
    }
    fill_row(row, 0, k - 1);
    fill_row(row + k - 1 + filled, 0, columns - (k - 1) - filled);
  }
  sum_down(w.sums, j->pitch, (row_terms){w.terms, j->pitch, NULL, 0}, k, b.rows, columns);
  for (int64_t y = 0; y < b.rows; y++) sum_along(w.sums + y * j->pitch, w.spare, k, n + k - 1);
}

// Starts a band's gradient with what the windows' slopes and offsets give.
static void start_gradient(const job* j, const side* image, band b, workspace w) {
  const int64_t n = j->a->width + image->margin, first = (b.plane * j->rows + b.y) * image->pitch;
  sum_holders(j, b, image->offset, image->pitch, n, 0, w);
  for (int64_t y = 0; y < b.rows; y++) {
    memcpy(image->grad + first + y * image->pitch, w.sums + y * j->pitch,
           (n + j->a->block - 1) * sizeof(real));
  }
  sum_holders(j, b, image->slope, image->pitch, n, 0, w);
  for (int64_t y = 0, at = first; y < b.rows; y++, at += image->pitch) {
    for (int64_t x = 0; x < n + j->a->block - 1; x++) {
      image->grad[at + x] -= w.sums[y * j->pitch + x] * image->pixels[at + x];
    }
  }
}

static void differentiate_pixels(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const workspace w = workspace_of(j, worker);
  const int64_t columns = j->a->width + j->a->block - 1;
  for (int64_t task = begin; task < end; task++) {
    const band b = band_of(j, task, j->rows);
    for (int s = 0; s < 2; s++) {
      if (j->sides[s].grad) start_gradient(j, &j->sides[s], b, w);
    }
    for (int64_t d = 0; d < j->a->disps; d++) {
      sum_holders(j, b, NULL, 0, j->a->width, d, w);
      for (int s = 0; s < 2; s++) {
        for (int64_t y = 0; j->sides[s].grad && y < b.rows; y++) {
          real* restrict grad = j->sides[s].grad + row_at(j, s, b.plane, b.y + y, d);
          const real* opposite = j->sides[1 - s].pixels + row_at(j, 1 - s, b.plane, b.y + y, d);
          const real* sums = w.sums + y * j->pitch;
          for (int64_t x = 0; x < columns; x++) grad[x] += sums[x] * opposite[x];
        }
      }
    }
  }
}

// Gives each pixel the gradient of all its copies in the padding.
static void fold_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const pcops_xcorrvol_args* a = j->a;
  for (int64_t row = begin; row < end; row++) {
    const xcorr_copies down = copies_of(row % a->height, a->height, a->block, 0);
    for (int s = 0; s < 2; s++) {
      const side* image = &j->sides[s];
      for (int64_t x = 0; image->grad && x < a->width; x++) {
        const xcorr_copies along = copies_of(x, a->width, a->block, image->margin);
        const real* plane = image->grad + row / a->height * j->rows * image->pitch;
        real sum = 0;
        for (int64_t v = down.begin; v < down.end; v++) {
          for (int64_t u = along.begin; u < along.end; u++) sum += plane[v * image->pitch + u];
        }
        store_element(a->grads[s], a->dtype, (j->first_plane * a->height + row) * a->width + x,
                      sum);
      }
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_xcorrvol_backward)(pcops_context* ctx,
                                                    const pcops_xcorrvol_args* a) {
  job j = plan(a);
  const int64_t total = a->batch * a->channels, group = xcorr_group(total, j.rows * j.pitch);
  PCOPS_TRY(allocate(ctx, &j, group, true));
  for (; j.first_plane < total; j.first_plane += group) {
    const int64_t planes = pcops_min(group, total - j.first_plane);
    prepare(ctx, &j, planes);
    pcops_parallel(ctx, planes * pcops_ceil_div(a->height, j.band), 1, differentiate_windows, &j);
    pcops_parallel(ctx, planes * pcops_ceil_div(j.rows, j.band), 1, differentiate_pixels, &j);
    pcops_parallel(ctx, planes * a->height, (1 << 14) / j.pitch, fold_rows, &j);
  }
  return PCOPS_OK;
}
