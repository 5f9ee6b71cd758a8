// What the correlation volume's passes share: the prepared images, and the correlations of one band
// of rows at one disparity.
#ifndef PCOPS_CPU_STEREO_XCORRVOL_H
#define PCOPS_CPU_STEREO_XCORRVOL_H

#include "common/stereo/xcorrvol.h"
#include "cpu/base/parallel.h"
#include "cpu/stereo/image_rows.h"

// Several disparities are taken at once, so that the images' rows come from the nearest cache.
enum { FIELDS = 4, MAX_BAND = 16 };

// A group of one image's planes. Every array has the padded image's shape.
typedef struct {
  int64_t margin, pitch;
  real *pixels, *mean, *norm;
  bool* faint;  // for each row: whether a window varies so little that cancellation may matter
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

// One worker's rows. `terms` holds band + block - 1 of them, `sums` a band for each field.
typedef struct {
  real *spare, *grad, *sums, *terms;
} workspace;

static inline workspace workspace_of(const job* j, int worker) {
  real* base = j->workspace + worker * j->worker_size;
  return (workspace){base, base + j->pitch, base + 2 * j->pitch,
                     base + (2 + FIELDS * j->band) * j->pitch};
}

// Where row y of a plane starts for side `s`, once it is shifted by `d`.
PCOPS_INLINE int64_t row_at(const job* j, int s, int64_t plane, int64_t y, int64_t d) {
  return (plane * j->rows + y) * j->sides[s].pitch + (s ? j->sides[s].margin - d : 0);
}

// Where row y of a plane's image starts in the volume, at disparity `d`.
PCOPS_INLINE int64_t voxel_row(const job* j, int64_t plane, int64_t y, int64_t d) {
  const pcops_xcorrvol_args* a = j->a;
  return (((j->first_plane + plane) / a->channels * a->disps + d) * a->height + y) * a->width;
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
static inline void measure_row(const job* j, const side* image, int64_t row, workspace w) {
  const int64_t at = row * image->pitch, k = j->a->block, n = j->a->width + image->margin;
  const real fraction = xcorr_trusted_fraction(j->a->dtype == PCOPS_F64) * (real)(k * k);
  unsigned faint = 0;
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
    const vreal step = first / (real)(k * k), mean = vload(pixels + x) + step;
    const vreal energy = vmax(vsplat(0), second - first * step);
    vstore(image->mean + at + x, mean);
    vstore(image->norm + at + x, vsqrt(energy));
    faint |= vbits(vlt(vsplat(0), energy) & vlt(energy, mean * mean * fraction));
  }
  image->faint[row] = faint;
  // Lanes beyond the row count as flat windows, which take no part in anything.
  fill_row(image->mean + at + n, 0, GROUP_LANES);
  fill_row(image->norm + at + n, 0, GROUP_LANES);
}

static inline void measure_rows(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  for (int64_t row = begin; row < end; row++) {
    for (const side* image = j->sides; image < j->sides + 2; image++)
      measure_row(j, image, row / j->a->height * j->rows + row % j->a->height,
                  workspace_of(j, worker));
  }
}

// Unless it must be `exact`, the quotient may have the precision of a float.
PCOPS_INLINE vreal over_norms(vreal numerator, vreal norms, bool exact) {
  const vreal divisor = norms + XCORR_EPS;
#ifdef __AVX512F__
  if (!exact) {
    const vreal r = _mm512_rcp14_pd(divisor), quotient = numerator * r;
    return _mm512_maskz_fmadd_pd(_mm512_cmp_pd_mask(norms, vsplat(0), _CMP_NEQ_UQ), quotient,
                                 vfma(-divisor, r, vsplat(1)), quotient);
  }
#endif
  (void)exact;
  return vselect(veq(norms, vsplat(0)), vsplat(0), numerator / divisor);
}

// Sums the products down the windows of a band, for `fields` disparities from `d` on.
static inline void sum_products(const job* j, band b, int64_t d, int64_t fields, workspace w) {
  const side left = j->sides[0], right = j->sides[1];
  const real* own = left.pixels + row_at(j, 0, b.plane, b.y, d);
  const real* other = right.pixels + row_at(j, 1, b.plane, b.y, d);
  const int64_t block = j->a->block, pitch = j->pitch, field = j->band * pitch;
  FOR_GROUPS(x, j->a->width + block - 1) {
    for (int64_t f = 0; f < fields; f++) {
      const row_terms products = {own + x, left.pitch, other + x - f, right.pitch};
      sum_down(w.sums + f * field + x, pitch, products, block, b.rows, 1);
    }
  }
}

// Recomputes the correlations that cancellation may have spoilt. `l` and `r` are the row's places.
static inline void mend_row(const job* j, real* row, int64_t l, int64_t r) {
  const side left = j->sides[0], right = j->sides[1];
  const int64_t block = j->a->block;
  const real fraction = xcorr_trusted_fraction(j->a->dtype == PCOPS_F64) * (real)(block * block);
  FOR_VECTORS(x, j->a->width) {
    const vreal norms = vload(left.norm + l + x) * vload(right.norm + r + x);
    const vreal means = vload(left.mean + l + x) * vload(right.mean + r + x);
    unsigned doubtful =
        vbits(vlt(norms + XCORR_EPS, vabs(means) * fraction) & vlt(vsplat(0), norms));
    for (; doubtful; doubtful &= doubtful - 1) {
      const int64_t i = x + __builtin_ctz(doubtful);
      row[i] = centred_dot(left.pixels + l + i, left.pitch, left.mean[l + i], right.pixels + r + i,
                           right.pitch, right.mean[r + i], (int)block) /
               (left.norm[l + i] * right.norm[r + i] + XCORR_EPS);
    }
  }
}

// Turns row `y` of field `f` of sum_products into correlations, and returns it. Meanwhile it
// fetches that row of the volume, for which the caller would otherwise wait.
static inline real* correlate(const job* j, band b, int64_t y, int64_t d, int64_t f, workspace w) {
  const side left = j->sides[0], right = j->sides[1];
  const int64_t l = row_at(j, 0, b.plane, b.y + y, d + f),
                r = row_at(j, 1, b.plane, b.y + y, d + f);
  const int64_t block = j->a->block, width = j->a->width;
  const bool exact = j->a->dtype == PCOPS_F64;
  real* row = w.sums + (f * j->band + y) * j->pitch;
  const int64_t bytes = pcops_dtype_size(j->a->dtype);
  const char* voxels = (const char*)j->a->volume + voxel_row(j, b.plane, b.y + y, d + f) * bytes;
  sum_threes(w.spare, row, block, width);
  FOR_GROUPS(first, width) {
    vreal sums[GROUP];
    for (int64_t i = 0; i < GROUP_LANES; i += 16) __builtin_prefetch(voxels + (first + i) * bytes);
    sum_group(sums, w.spare, row, block, first);
    FOR_GROUP(g) {
      const int64_t x = first + g * LANES;
      const vreal means = vload(left.mean + l + x) * vload(right.mean + r + x);
      const vreal norms = vload(left.norm + l + x) * vload(right.norm + r + x);
      const vreal dot = vmuladd(means, vsplat((real)(-block * block)), sums[g]);
      vstore(row + x, over_norms(dot, norms, exact));
    }
  }
  const int64_t padded_row = b.plane * j->rows + b.y + y;
  if (left.faint[padded_row] || right.faint[padded_row]) mend_row(j, row, l, r);
  return row;
}

static inline job plan(const pcops_xcorrvol_args* a) {
  job j = {.a = a, .rows = a->height + a->block - 1, .band = pcops_min(a->block, MAX_BAND)};
  j.sides[1].margin = a->disps;
  for (int s = 0; s < 2; s++) j.sides[s].pitch = row_pitch(a->width + j.sides[s].margin + a->block);
  j.pitch = row_pitch(a->width + a->disps + 2 * a->block);
  j.worker_size = ((FIELDS + 1) * j.band + a->block + 1) * j.pitch;
  return j;
}

static inline pcops_status allocate(pcops_context* ctx, job* j, int64_t planes, bool backward) {
  PCOPS_TRY_ALLOCATE(ctx, j->workspace, ctx->threads * j->worker_size);
  memset(j->workspace, 0, ctx->threads * j->worker_size * sizeof(real));
  for (int s = 0; s < 2; s++) {
    side* image = &j->sides[s];
    PCOPS_TRY_ALLOCATE(ctx, image->faint, planes * j->rows);
    const int64_t size = planes * j->rows * image->pitch;
    real** arrays[] = {&image->pixels, &image->mean,   &image->norm,
                       &image->slope,  &image->offset, &image->grad};
    for (int i = 0; i < (backward && j->a->grads[s] ? 6 : 3); i++)
      PCOPS_TRY_ALLOCATE(ctx, *arrays[i], size);
  }
  return PCOPS_OK;
}

static inline void prepare(const pcops_context* ctx, job* j, int64_t planes) {
  const int64_t grain = (1 << 14) / j->pitch;
  pcops_parallel(ctx, planes * j->rows, grain, pad_rows, j);
  pcops_parallel(ctx, planes * j->a->height, grain, measure_rows, j);
}

#endif
