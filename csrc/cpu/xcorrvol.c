// The correlation volume and its gradients, a band of rows and one disparity at a time.
// Variants: f64
#include "common/xcorrvol.h"

#include "cpu/image_rows.h"
#include "cpu/parallel.h"

enum { MAX_BAND = 16 };

// A group of one image's planes. Every array has the padded image's shape.
typedef struct {
  int64_t margin, pitch;
  real *pixels, *mean, *norm;
  real *slope, *offset, *grad;  // only where the gradient is wanted
} side;

typedef struct {
  const pcops_xcorrvol_args* a;
  side sides[2];
  int64_t first_plane;  // of the group
  int64_t rows, band;   // of a padded plane, and of a task
  real* workspace;
  int64_t pitch, worker_size;
} job;

// One worker's rows. `terms` holds band + block - 1 of them, `sums` a band.
typedef struct {
  real *spare, *grad, *sums, *terms;
} workspace;

static workspace workspace_of(const job* j, int worker) {
  real* base = j->workspace + worker * j->worker_size;
  return (workspace){base, base + j->pitch, base + 2 * j->pitch, base + (2 + j->band) * j->pitch};
}

// Where row y of a plane starts for side `s`, once it is shifted by `d`.
PCOPS_INLINE int64_t row_at(const job* j, int s, int64_t plane, int64_t y, int64_t d) {
  return (plane * j->rows + y) * j->sides[s].pitch + (s ? j->sides[s].margin - d : 0);
}

// A task's rows, out of planes or images of `height`.
typedef struct {
  int64_t plane, y, rows;
} band;

static band band_of(const job* j, int64_t task, int64_t height) {
  const int64_t bands = pcops_ceil_div(height, j->band), y = task % bands * j->band;
  return (band){task / bands, y, pcops_min(j->band, height - y)};
}

static void pad_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const pcops_xcorrvol_args* a = j->a;
  for (int64_t row = begin; row < end; row++) {
    const int64_t y = pcops_clamp(row % j->rows - a->block / 2, 0, a->height - 1);
    const int64_t first = ((j->first_plane + row / j->rows) * a->height + y) * a->width;
    for (int s = 0; s < 2; s++) {
      const side* image = &j->sides[s];
      const int64_t before = image->margin + a->block / 2;
      real* to = image->pixels + row * image->pitch;
      load_row(to + before, a->images[s], a->dtype, first, a->width);
      replicate_ends(to, before, a->width, image->pitch);
    }
  }
}

// Sums are taken about one of the window's own pixels, so a flat window's norm is exactly 0.
static void measure_row(const side* image, int64_t at, int64_t k, int64_t n, workspace w) {
  const real* pixels = image->pixels + at;
  real *firsts = w.spare, *seconds = w.grad;
  FOR_VECTORS(x, pcops_round_up(n, LANES) + k - 1) {
    vreal first = vsplat(0), second = first;
    for (int64_t i = 1; i < k; i++) {
      const vreal step = vload(pixels + i * image->pitch + x) - vload(pixels + x);
      first += step;
      second = vmuladd(step, step, second);
    }
    vstore(firsts + x, first);
    vstore(seconds + x, second);
  }
  FOR_VECTORS(x, n) {
    vreal first = vsplat(0), second = first;
    for (int64_t i = x; i < x + k; i++) {
      const vreal step = vload(pixels + i) - vload(pixels + x), own = vload(firsts + i);
      const vreal moved = vmuladd(step, vsplat((real)k), own);
      first += moved;
      second += vmuladd(step, own + moved, vload(seconds + i));
    }
    const vreal mean = first / (real)(k * k);
    vstore(image->mean + at + x, vload(pixels + x) + mean);
    vstore(image->norm + at + x, vsqrt(vmax(vsplat(0), second - first * mean)));
  }
  // Lanes beyond the row count as flat windows, which take no part in anything.
  fill_row(image->mean + at + n, 0, LANES);
  fill_row(image->norm + at + n, 0, LANES);
}

static void measure_rows(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  for (int64_t row = begin; row < end; row++) {
    for (const side* image = j->sides; image < j->sides + 2; image++) {
      const int64_t at = (row / j->a->height * j->rows + row % j->a->height) * image->pitch;
      measure_row(image, at, j->a->block, j->a->width + image->margin, workspace_of(j, worker));
    }
  }
}

PCOPS_INLINE vreal over_norms(vreal numerator, vreal norms) {
  return vselect(veq(norms, vsplat(0)), vsplat(0), numerator / (norms + XCORR_EPS));
}

// Turns a row of sums of products into correlations. `l` and `r` are its places in the two sides.
static void normalise_row(const job* j, real* row, int64_t l, int64_t r) {
  const side left = j->sides[0], right = j->sides[1];
  const int64_t block = j->a->block, width = j->a->width;
  const real share = xcorr_trusted_share(j->a->dtype == PCOPS_F64);
  FOR_VECTORS(x, width) {
    const vreal norms = vload(left.norm + l + x) * vload(right.norm + r + x);
    const vreal level =
        vload(left.mean + l + x) * vload(right.mean + r + x) * (real)(block * block);
    vstore(row + x, over_norms(vload(row + x) - level, norms));
    unsigned doubtful = vbits(vlt(norms + XCORR_EPS, vabs(level) * share) & vlt(vsplat(0), norms));
    for (; doubtful; doubtful &= doubtful - 1) {
      const int64_t i = x + __builtin_ctz(doubtful);
      row[i] = centred_dot(left.pixels + l + i, left.pitch, left.mean[l + i], right.pixels + r + i,
                           right.pitch, right.mean[r + i], (int)block) /
               (left.norm[l + i] * right.norm[r + i] + XCORR_EPS);
    }
  }
}

// Leaves a band's correlations in `rows`.
static void correlate(const job* j, band b, int64_t d, real* rows, real* spare) {
  const side *left = &j->sides[0], *right = &j->sides[1];
  const int64_t l = row_at(j, 0, b.plane, b.y, d), r = row_at(j, 1, b.plane, b.y, d);
  const row_terms products = {left->pixels + l, left->pitch, right->pixels + r, right->pitch};
  sum_down(rows, j->pitch, products, j->a->block, b.rows, j->a->width + j->a->block - 1);
  for (int64_t y = 0; y < b.rows; y++) {
    sum_along(rows + y * j->pitch, spare, j->a->block, j->a->width);
    normalise_row(j, rows + y * j->pitch, l + y * left->pitch, r + y * right->pitch);
  }
}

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

// Sets `to` to the weights `a` of one row of pairs, followed by zeros up to a whole vector.
static void weigh_row(const job* j, real* to, int64_t plane, int64_t y, int64_t d) {
  const pcops_xcorrvol_args* a = j->a;
  const int64_t image = (j->first_plane + plane) / a->channels, width = a->width;
  const real* left = j->sides[0].norm + row_at(j, 0, plane, y, d);
  const real* right = j->sides[1].norm + row_at(j, 1, plane, y, d);
  load_row(to, a->volume, a->dtype, ((image * a->disps + d) * a->height + y) * width, width);
  FOR_VECTORS(x, width)
  vstore(to + x, over_norms(vload(to + x), vload(left + x) * vload(right + x)));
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
    for (int64_t d = 0; d < j->a->disps; d++) {
      correlate(j, b, d, w.sums, w.spare);
      for (int64_t y = b.y; y < b.y + b.rows; y++) {
        const int64_t at[2] = {row_at(j, 0, b.plane, y, d), row_at(j, 1, b.plane, y, d)};
        weigh_row(j, w.grad, b.plane, y, d);
        for (int s = 0; s < 2; s++) {
          if (j->sides[s].grad) add_pairs(j, s, at, w.grad, w.sums + (y - b.y) * j->pitch);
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

static job plan(const pcops_xcorrvol_args* a) {
  job j = {.a = a, .rows = a->height + a->block - 1, .band = pcops_min(a->block, MAX_BAND)};
  j.sides[1].margin = a->disps;
  for (int s = 0; s < 2; s++) j.sides[s].pitch = row_pitch(a->width + j.sides[s].margin + a->block);
  j.pitch = row_pitch(a->width + a->disps + 2 * a->block);
  j.worker_size = (2 * j.band + a->block + 1) * j.pitch;
  return j;
}

static pcops_status allocate(pcops_context* ctx, job* j, int64_t planes, bool backward) {
  PCOPS_SCRATCH(ctx, j->workspace, ctx->threads * j->worker_size);
  memset(j->workspace, 0, ctx->threads * j->worker_size * sizeof(real));
  for (int s = 0; s < 2; s++) {
    side* image = &j->sides[s];
    const int64_t size = planes * j->rows * image->pitch;
    real** arrays[] = {&image->pixels, &image->mean,   &image->norm,
                       &image->slope,  &image->offset, &image->grad};
    for (int i = 0; i < (backward && j->a->grads[s] ? 6 : 3); i++)
      PCOPS_SCRATCH(ctx, *arrays[i], size);
  }
  return PCOPS_OK;
}

static void prepare(const pcops_context* ctx, job* j, int64_t planes) {
  const int64_t grain = (1 << 14) / j->pitch;
  pcops_parallel(ctx, planes * j->rows, grain, pad_rows, j);
  pcops_parallel(ctx, planes * j->a->height, grain, measure_rows, j);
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
