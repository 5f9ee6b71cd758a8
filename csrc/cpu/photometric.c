// The photometric losses and their gradients, a band of rows at a time.
// Variants: f64 any
#include "common/photometric.h"

#include "cpu/image_rows.h"
#include "cpu/parallel.h"

enum { BAND = 32 };

typedef struct {
  const pcops_photometric_args* a;
  int64_t reach;  // rows above and below a band
  int64_t pitch;  // a row has 2 * reach columns before the image's and after them
  real* workspace;
  int64_t area;  // of each of a worker's arrays
} job;

// The arrays of one band. Row `reach` and column 2 * `reach` are its first pixel.
typedef struct {
  int64_t image, y, rows;
  real *pixels[2], *upstream, *sums[2];
} band;

enum { ARRAYS = 5 };

static band band_of(const job* j, int64_t task, int worker) {
  const int64_t bands = pcops_ceil_div(j->a->height, BAND), y = task % bands * BAND, n = j->area;
  real* w = j->workspace + n * ARRAYS * worker;
  return (band){task / bands, y,         pcops_min(BAND, j->a->height - y),
                {w, w + n},   w + 2 * n, {w + 3 * n, w + 4 * n}};
}

// Where a band's first pixel lies in plane `plane` of an array.
static int64_t first_pixel(const job* j, const band* b, int64_t plane) {
  return (plane * j->a->height + b->y) * j->a->width;
}

// Row `i` of the band's arrays, from a plane whose borders are replicated.
static void load_padded(const job* j, const band* b, real* to, int side, int64_t plane, int64_t i) {
  const pcops_photometric_args* a = j->a;
  const int64_t y = pcops_clamp(b->y - j->reach + i, 0, a->height - 1);
  load_row(to + 2 * j->reach, a->images[side], a->dtype, (plane * a->height + y) * a->width,
           a->width);
  replicate_ends(to, 2 * j->reach, a->width, j->pitch);
}

// The loss's gradient, which is 0 outside the image.
static void load_upstream(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  for (int64_t i = 0; i < b->rows + 2 * j->reach; i++) {
    const int64_t y = b->y - j->reach + i, n = y >= 0 && y < a->height ? a->width : 0;
    real* row = b->upstream + i * j->pitch;
    fill_row(row, 0, 2 * j->reach);
    load_row(row + 2 * j->reach, a->loss, a->dtype, (b->image * a->height + y) * a->width, n);
    fill_row(row + 2 * j->reach + n, 0, j->pitch - 2 * j->reach - n);
  }
}

static void store_scaled(const job* j, void* to, int64_t first, real* row, double scale) {
  const int64_t width = j->a->width;
  FOR_VECTORS(x, width) vstore(row + x, vload(row + x) * (real)scale);
  store_row(to, j->a->dtype, first, row, width);
}

// Row y of `sums` is the sum of rows y to y + block - 1 of `terms`.
static void sum_rows(const job* j, real* sums, const real* terms, int64_t rows) {
  const int64_t block = j->a->block, pitch = j->pitch;
  for (int64_t y = 0; y < rows; y += block) {
    sum_down(sums + y * pitch, pitch, (row_terms){terms + y * pitch, pitch, NULL, 0}, block,
             pcops_min(block, rows - y), j->a->width + 4 * j->reach);
  }
}

PCOPS_INLINE vreal vpenalty(bool squared, vreal x) { return squared ? x * x : vabs(x); }

PCOPS_INLINE vreal vpenalty_slope(bool squared, vreal x) {
  const vreal zero = vsplat(0);
  return squared ? x : vselect(vlt(zero, x), vsplat(1), vselect(vlt(x, zero), vsplat(-1), zero));
}

static void box_loss(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  const bool squared = is_squared(a->kind);
  const int64_t pitch = j->pitch;
  real *terms = b->sums[1], *estimate = b->pixels[0], *target = b->pixels[1];
  for (int64_t i = 0; i < b->rows + a->block - 1; i++) {
    fill_row(terms + i * pitch, 0, pitch);
    for (int64_t plane = b->image * a->channels; plane < (b->image + 1) * a->channels; plane++) {
      for (int s = 0; s < 2; s++) load_padded(j, b, b->pixels[s], s, plane, i);
      FOR_VECTORS(x, pitch) {
        vadd_to(terms + i * pitch + x, vpenalty(squared, vload(estimate + x) - vload(target + x)));
      }
    }
  }
  sum_rows(j, b->sums[0], terms, b->rows);
  for (int64_t y = 0; y < b->rows; y++) {
    real* row = b->sums[0] + y * pitch + j->reach;
    sum_along(row, estimate, a->block, a->width);
    store_scaled(j, a->loss, first_pixel(j, b, b->image) + y * a->width, row, loss_scale(a));
  }
}

// Leaves in row y of sums[0] the upstream gradient of all the windows that read each pixel, as
// often as they read it. Only the first and last pixels of an axis are read more than once.
static void sum_readers(const job* j, const band* b) {
  const int block = (int)j->a->block, h = (int)j->a->height, w = (int)j->a->width;
  const int reach = (int)j->reach, skip = 1 - block % 2;
  load_upstream(j, b);
  sum_rows(j, b->sums[0], b->upstream + skip * j->pitch, b->rows);
  for (int y = (int)b->y; y < b->y + b->rows; y++) {
    real* row = b->sums[0] + (y - b->y) * j->pitch;
    for (int v = y - reach; (y == 0 || y == h - 1) && v <= y + reach; v++) {
      const real* upstream = b->upstream + (v - b->y + reach) * j->pitch;
      const int more = times_read(v, y, h, block) - 1;
      FOR_VECTORS(x, more > 0 ? j->pitch : 0) vadd_to(row + x, vload(upstream + x) * (real)more);
    }
    real first = 0, last = 0;
    for (int i = 0; i <= reach; i++) {
      first += row[2 * reach + i] * (real)times_read(i, 0, w, block);
      last += row[2 * reach + w - 1 - i] * (real)times_read(w - 1 - i, w - 1, w, block);
    }
    sum_along(row + reach + skip, b->pixels[0], block, w);
    memmove(row, row + reach + skip, w * sizeof(real));
    row[0] = first;
    row[w - 1] = last;
  }
}

static void box_gradient(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  const bool squared = is_squared(a->kind);
  const int64_t width = a->width;
  real *estimate = b->pixels[0], *target = b->pixels[1];
  sum_readers(j, b);
  for (int64_t plane = b->image * a->channels; plane < (b->image + 1) * a->channels; plane++) {
    for (int64_t y = 0; y < b->rows; y++) {
      const int64_t first = first_pixel(j, b, plane) + y * width;
      const real* readers = b->sums[0] + y * j->pitch;
      for (int s = 0; s < 2; s++) load_row(b->pixels[s], a->images[s], a->dtype, first, width);
      FOR_VECTORS(x, width) {
        const vreal slope = vpenalty_slope(squared, vload(estimate + x) - vload(target + x));
        vstore(estimate + x, slope * vload(readers + x));
        vstore(target + x, -vload(estimate + x));
      }
      for (int s = 0; s < 2; s++) {
        if (a->grads[s]) store_scaled(j, a->grads[s], first, b->pixels[s], gradient_scale(a));
      }
    }
  }
}

// 1 / sqrt(t² + eps). One Newton step brings the estimate to within two roundings.
PCOPS_INLINE vreal census_root(vreal t, vreal eps) {
  const vreal x = vmuladd(t, t, eps);
#if defined(X86) && !defined(PCOPS_TYPE_F64)
#ifdef __AVX512F__
  const vreal r = _mm512_rsqrt14_ps(x);
#else
  const vreal r = _mm256_rsqrt_ps(x);
#endif
  return r * vfma(x * r, r * -0.5F, vsplat(1.5F));
#else
  return 1 / vsqrt(x);
#endif
}

// The pairs of one row at one offset: pixel p + x with pixel q + x.
typedef struct {
  int64_t p, q, count;
  bool p_reads_q, q_reads_p;
} pair_row;

// A term is the same from either of its pixels, so it is computed once and given to both.
PCOPS_INLINE void add_census_terms(const band* b, pair_row r, vreal eps, bool squared) {
  const real *estimate = b->pixels[0], *target = b->pixels[1];
  real* sums = b->sums[0];
  FOR_VECTORS(x, r.count) {
    const vreal e = vload(estimate + r.p + x) - vload(estimate + r.q + x);
    const vreal t = vload(target + r.p + x) - vload(target + r.q + x);
    const vreal term = vpenalty(squared, e * census_root(e, eps) - t * census_root(t, eps));
    if (r.p_reads_q) vadd_to(sums + r.p + x, term);
    if (r.q_reads_p) vadd_to(sums + r.q + x, term);
  }
}

PCOPS_INLINE void add_census_slopes(const band* b, int side, pair_row r, vreal eps, bool squared) {
  const real *own = b->pixels[side], *other = b->pixels[1 - side], *upstream = b->upstream;
  real* sums = b->sums[side];
  FOR_VECTORS(x, r.count) {
    const vreal e = vload(own + r.p + x) - vload(own + r.q + x), root = census_root(e, eps);
    const vreal t = vload(other + r.p + x) - vload(other + r.q + x);
    const vreal gap = squared ? e * root - t * census_root(t, eps) : e - t;
    vreal weight = r.p_reads_q ? vload(upstream + r.p + x) : vsplat(0);
    if (r.q_reads_p) weight += vload(upstream + r.q + x);
    const vreal slope = vpenalty_slope(squared, gap) * (root * root * root) * weight;
    vadd_to(sums + r.p + x, slope);
    vadd_to(sums + r.q + x, -slope);
  }
}

static void add_pair_row(const job* j, const band* b, pair_row r, bool backward) {
  const vreal eps = vsplat((real)j->a->eps);
  const bool squared = is_squared(j->a->kind);
  if (!backward && squared) add_census_terms(b, r, eps, true);
  if (!backward && !squared) add_census_terms(b, r, eps, false);
  for (int s = 0; s < 2 && backward; s++) {
    if (j->a->grads[s] && squared) add_census_slopes(b, s, r, eps, true);
    if (j->a->grads[s] && !squared) add_census_slopes(b, s, r, eps, false);
  }
}

// Visits once each pair that has a pixel in the band.
static void add_census_plane(const job* j, const band* b, int64_t plane, bool backward) {
  const int64_t reach = j->reach, after = (j->a->block - 1) / 2;
  for (int64_t i = 0; i < b->rows + 2 * reach; i++) {
    for (int s = 0; s < 2; s++) load_padded(j, b, b->pixels[s] + i * j->pitch, s, plane, i);
  }
  for (int64_t i = 0; i < reach + b->rows; i++) {
    for (int64_t dy = pcops_max(reach - i, 0); dy <= reach; dy++) {
      for (int64_t dx = dy ? -reach : 0; dx <= reach; dx++) {
        const int64_t p = i * j->pitch + 2 * reach - pcops_max(dx, 0);
        const pair_row r = {p, p + dy * j->pitch + dx, j->a->width + (dx < 0 ? -dx : dx),
                            dy <= after && dx <= after, -dx <= after};
        if (r.p_reads_q || r.q_reads_p) add_pair_row(j, b, r, backward);
      }
    }
  }
}

static real* census_row(const job* j, real* sums, int64_t y) {
  return sums + (j->reach + y) * j->pitch + 2 * j->reach;
}

static void census_loss(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  fill_row(b->sums[0], 0, j->area);
  for (int64_t c = 0; c < a->channels; c++)
    add_census_plane(j, b, b->image * a->channels + c, false);
  for (int64_t y = 0; y < b->rows; y++) {
    const int64_t first = first_pixel(j, b, b->image) + y * a->width;
    store_scaled(j, a->loss, first, census_row(j, b->sums[0], y), loss_scale(a));
  }
}

static void census_gradient(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  load_upstream(j, b);
  for (int64_t plane = b->image * a->channels; plane < (b->image + 1) * a->channels; plane++) {
    for (int s = 0; s < 2; s++) fill_row(b->sums[s], 0, a->grads[s] ? j->area : 0);
    add_census_plane(j, b, plane, true);
    for (int s = 0; s < 2; s++) {
      for (int64_t y = b->y; a->grads[s] && y < b->y + b->rows; y++) {
        // A pixel on the border also stands for its copies in the padding.
        real* row = census_row(j, b->sums[s], y - b->y);
        const int64_t step = y == 0 || y == a->height - 1 ? 1 : pcops_max(a->width - 1, 1);
        for (int64_t x = 0; x < a->width; x += step) {
          row[x] = 0;
          add_pixel_gradient(&row[x], a, s, plane, (int)y, (int)x);
        }
        store_scaled(j, a->grads[s], (plane * a->height + y) * a->width, row, gradient_scale(a));
      }
    }
  }
}

static void loss_bands(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  for (int64_t task = begin; task < end; task++) {
    const band b = band_of(j, task, worker);
    (is_census(j->a->kind) ? census_loss : box_loss)(j, &b);
  }
}

static void gradient_bands(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  for (int64_t task = begin; task < end; task++) {
    const band b = band_of(j, task, worker);
    (is_census(j->a->kind) ? census_gradient : box_gradient)(j, &b);
  }
}

static void loss_pixels(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_photometric_args* a = state;
  for (int64_t i = begin; i < end; i++) store_pixel_loss(a, i, (real)loss_scale(a));
}

static void gradient_pixels(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_photometric_args* a = state;
  for (int64_t i = begin; i < end; i++) store_pixel_gradients(a, i, (real)gradient_scale(a));
}

// Bands pay for their padding, so a block far larger than the image goes pixel by pixel.
static pcops_status run(pcops_context* ctx, const pcops_photometric_args* a, bool backward) {
  if (a->block / 4 > pcops_min(a->height, a->width)) {
    const int64_t pixels = a->batch * (backward ? a->channels : 1) * a->height * a->width;
    pcops_parallel(ctx, pixels, 64, backward ? gradient_pixels : loss_pixels, (void*)a);
    return PCOPS_OK;
  }
  job j = {.a = a, .reach = a->block / 2};
  j.pitch = row_pitch(a->width + 4 * j.reach);
  j.area = (pcops_min(BAND, a->height) + 2 * j.reach) * j.pitch;
  const int64_t tasks = a->batch * pcops_ceil_div(a->height, BAND);
  const int64_t size = pcops_min(ctx->threads, tasks) * ARRAYS * j.area;
  PCOPS_SCRATCH(ctx, j.workspace, size);
  fill_row(j.workspace, 0, size);
  pcops_parallel(ctx, tasks, 1, backward ? gradient_bands : loss_bands, &j);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_photometric)(pcops_context* ctx, const pcops_photometric_args* a) {
  return run(ctx, a, false);
}

pcops_status PCOPS_VARIANT(pcops_photometric_backward)(pcops_context* ctx,
                                                       const pcops_photometric_args* a) {
  return run(ctx, a, true);
}
