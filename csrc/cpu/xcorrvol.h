// What the correlation volume's passes share: the prepared images, and the correlations of one band
// of rows at one disparity.
#ifndef PCOPS_CPU_XCORRVOL_H
#define PCOPS_CPU_XCORRVOL_H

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

static inline workspace workspace_of(const job* j, int worker) {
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

static inline band band_of(const job* j, int64_t task, int64_t height) {
  const int64_t bands = pcops_ceil_div(height, j->band), y = task % bands * j->band;
  return (band){task / bands, y, pcops_min(j->band, height - y)};
}

static inline void pad_rows(void* state, int64_t begin, int64_t end, int worker) {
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
static inline void measure_row(const side* image, int64_t at, int64_t k, int64_t n, workspace w) {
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

static inline void measure_rows(void* state, int64_t begin, int64_t end, int worker) {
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
static inline void normalise_row(const job* j, real* row, int64_t l, int64_t r) {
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
static inline void correlate(const job* j, band b, int64_t d, real* rows, real* spare) {
  const side *left = &j->sides[0], *right = &j->sides[1];
  const int64_t l = row_at(j, 0, b.plane, b.y, d), r = row_at(j, 1, b.plane, b.y, d);
  const row_terms products = {left->pixels + l, left->pitch, right->pixels + r, right->pitch};
  sum_down(rows, j->pitch, products, j->a->block, b.rows, j->a->width + j->a->block - 1);
  for (int64_t y = 0; y < b.rows; y++) {
    sum_along(rows + y * j->pitch, spare, j->a->block, j->a->width);
    normalise_row(j, rows + y * j->pitch, l + y * left->pitch, r + y * right->pitch);
  }
}

static inline job plan(const pcops_xcorrvol_args* a) {
  job j = {.a = a, .rows = a->height + a->block - 1, .band = pcops_min(a->block, MAX_BAND)};
  j.sides[1].margin = a->disps;
  for (int s = 0; s < 2; s++) j.sides[s].pitch = row_pitch(a->width + j.sides[s].margin + a->block);
  j.pitch = row_pitch(a->width + a->disps + 2 * a->block);
  j.worker_size = (2 * j.band + a->block + 1) * j.pitch;
  return j;
}

static inline pcops_status allocate(pcops_context* ctx, job* j, int64_t planes, bool backward) {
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

static inline void prepare(const pcops_context* ctx, job* j, int64_t planes) {
  const int64_t grain = (1 << 14) / j->pitch;
  pcops_parallel(ctx, planes * j->rows, grain, pad_rows, j);
  pcops_parallel(ctx, planes * j->a->height, grain, measure_rows, j);
}

#endif
