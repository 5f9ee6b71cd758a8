// The photometric losses and their gradients, a band of rows at a time.
//
// Variants: f64 any
#include "common/stereo/photometric.h"

#include "common/stereo/kernels.h"
#include "cpu/base/parallel.h"
#include "cpu/stereo/image_rows.h"

enum { BAND = 32 };

typedef struct {
  const pcops_photometric_args* a;
  int64_t halo;   // rows above and below a band
  int64_t pitch;  // a row has 2 * reach columns before the image's and after them
  real* workspace;
  int64_t area;  // of each of a worker's arrays
} job;

// The arrays of one band. Row `halo` and column 2 * `halo` are its first pixel.
typedef struct {
  int64_t image, y, rows;
  real *pixels[2], *upstream, *sums, *pairs;
} band;

enum { ARRAYS = 5 };

static band band_of(const job* j, int64_t task, int worker) {
  const int64_t bands = pcops_ceil_div(j->a->height, BAND), y = task % bands * BAND, n = j->area;
  real* w = j->workspace + n * ARRAYS * worker;
  return (band){task / bands, y,        pcops_min(BAND, j->a->height - y), {w, w + n}, w + 2 * n,
                w + 3 * n,    w + 4 * n};
}

// Where a band's first pixel lies in plane `plane` of an array.
static int64_t first_pixel(const job* j, const band* b, int64_t plane) {
  return (plane * j->a->height + b->y) * j->a->width;
}

// Row `i` of the band's arrays, from a plane whose borders are replicated.
static void load_padded(const job* j, const band* b, real* to, int side, int64_t plane, int64_t i) {
  const pcops_photometric_args* a = j->a;
  const int64_t y = pcops_clamp(b->y - j->halo + i, 0, a->height - 1);
  load_row(to + 2 * j->halo, a->images[side], a->dtype, (plane * a->height + y) * a->width,
           a->width);
  replicate_ends(to, 2 * j->halo, a->width, j->pitch);
}

// The loss's gradient, which is 0 outside the image.
static void load_upstream(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  for (int64_t i = 0; i < b->rows + 2 * j->halo; i++) {
    const int64_t y = b->y - j->halo + i, n = y >= 0 && y < a->height ? a->width : 0;
    real* row = b->upstream + i * j->pitch;
    fill_row(row, 0, 2 * j->halo);
    load_row(row + 2 * j->halo, a->loss, a->dtype, (b->image * a->height + y) * a->width, n);
    fill_row(row + 2 * j->halo + n, 0, j->pitch - 2 * j->halo - n);
  }
}

static void store_scaled(const job* j, void* to, int64_t first, const real* row, double scale) {
  store_row(to, j->a->dtype, first, row, (real)scale, j->a->width);
}

// Row y of b->sums is the sum of rows y to y + block - 1 of `terms`, for as many as `block` rows.
static void sum_rows(const job* j, const band* b, const real* terms, int64_t rows) {
  sum_down(b->sums, j->pitch, (row_terms){terms, j->pitch, NULL, 0}, j->a->block, rows,
           j->a->width + 3 * j->halo);
}

PCOPS_INLINE vreal vpenalty(bool squared, vreal x) { return squared ? x * x : vabs(x); }

PCOPS_INLINE vreal vpenalty_slope(bool squared, vreal x) {
  const vreal zero = vsplat(0);
  return squared ? x : vselect(vlt(zero, x), vsplat(1), vselect(vlt(x, zero), vsplat(-1), zero));
}

PCOPS_INLINE void add_penalties(real* restrict to, const real* estimate, const real* target,
                                bool squared, bool first, int64_t n) {
  for (int64_t x = 0; x < n; x++) {
    const real term = penalty(squared, estimate[x] - target[x]);
    to[x] = first ? term : to[x] + term;
  }
}

// Sets row `i` of b->pairs to the penalties of its pixels, summed over channels.
static void penalise_row(const job* j, const band* b, int64_t i) {
  const pcops_photometric_args* a = j->a;
  const int64_t y = pcops_clamp(b->y - j->halo + i, 0, a->height - 1), w = a->width;
  real *row = b->pairs + i * j->pitch, *to = row + 2 * j->halo;
  for (int64_t c = 0; c < a->channels; c++) {
    const int64_t first = ((b->image * a->channels + c) * a->height + y) * w;
    const real* estimate = view_row(b->pixels[0], a->images[0], a->dtype, first, w);
    const real* target = view_row(b->pixels[1], a->images[1], a->dtype, first, w);
    if (is_squared(a->kind)) {
      add_penalties(to, estimate, target, true, c == 0, w);
    } else {
      add_penalties(to, estimate, target, false, c == 0, w);
    }
  }
  replicate_ends(row, 2 * j->halo, w, w + 3 * j->halo);
}

static void box_loss(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  for (int64_t i = 0; i < a->block - 1; i++) penalise_row(j, b, i);
  for (int64_t top = 0; top < b->rows; top += a->block) {
    const int64_t rows = pcops_min(a->block, b->rows - top);
    for (int64_t y = top; y < top + rows; y++) penalise_row(j, b, y + a->block - 1);
    sum_rows(j, b, b->pairs + top * j->pitch, rows);
    for (int64_t y = 0; y < rows; y++) {
      real* row = b->sums + y * j->pitch + j->halo;
      const int64_t first = first_pixel(j, b, b->image) + (top + y) * a->width;
      sum_along(row, b->pixels[0], a->block, a->width);
      store_scaled(j, a->loss, first, row, loss_scale(a));
    }
  }
}

// Turns the column sums of row `y` into the upstream gradient of all the windows that read each
// pixel, as often as they read it. Only the first and last pixels of an axis are read repeatedly.
static const real* sum_readers(const job* j, const band* b, real* row, int y) {
  const int block = (int)j->a->block, h = (int)j->a->height, w = (int)j->a->width;
  const int halo = (int)j->halo;
  for (int v = y - halo; (y == 0 || y == h - 1) && v <= y + halo; v++) {
    const real* upstream = b->upstream + (v - b->y + halo) * j->pitch;
    const int more = times_read(v, y, h, block) - 1;
    FOR_VECTORS(x, more > 0 ? w + 2 * halo : 0) vadd_to(row + x, vload(upstream + x) * (real)more);
  }
  real first = 0, last = 0;
  for (int i = 0; i <= halo; i++) {
    first += row[2 * halo + i] * (real)times_read(i, 0, w, block);
    last += row[2 * halo + w - 1 - i] * (real)times_read(w - 1 - i, w - 1, w, block);
  }
  row += halo + 1 - block % 2;
  sum_along(row, b->pixels[0], block, w);
  row[0] = first;
  row[w - 1] = last;
  return row;
}

static void store_box_gradients(const job* j, const band* b, const real* readers, int64_t first) {
  const pcops_photometric_args* a = j->a;
  const int64_t w = a->width;
  const real* estimate = view_row(b->pixels[0], a->images[0], a->dtype, first, w);
  const real* target = view_row(b->pixels[1], a->images[1], a->dtype, first, w);
  real* restrict grad = b->pairs;
  const bool squared = is_squared(a->kind);
  for (int64_t x = 0; x < w; x++)
    grad[x] = penalty_slope(squared, estimate[x] - target[x]) * readers[x];
  if (a->grads[0]) store_scaled(j, a->grads[0], first, grad, gradient_scale(a));
  if (a->grads[1]) store_scaled(j, a->grads[1], first, grad, -gradient_scale(a));
}

static void box_gradient(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  load_upstream(j, b);
  for (int64_t top = 0; top < b->rows; top += a->block) {
    const int64_t rows = pcops_min(a->block, b->rows - top);
    sum_rows(j, b, b->upstream + (top + 1 - a->block % 2) * j->pitch, rows);
    for (int64_t y = top; y < top + rows; y++) {
      const real* readers = sum_readers(j, b, b->sums + (y - top) * j->pitch, (int)(b->y + y));
      for (int64_t plane = b->image * a->channels; plane < (b->image + 1) * a->channels; plane++)
        store_box_gradients(j, b, readers, first_pixel(j, b, plane) + y * a->width);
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

// A term is the same from either of its pixels, and a slope the opposite, so each is computed once:
// for the pixels p of one row, and the pixels q that lie `dy` rows below and `dx` columns on. Row
// reach + dx of b->pairs keeps them for q. `side` is the image to differentiate, or LOSS.
enum { LOSS = -1 };

PCOPS_INLINE void add_pairs(const job* j, const band* b, int64_t row, int64_t dy, int side,
                            bool squared) {
  const int64_t halo = j->halo, after = (j->a->block - 1) / 2, pitch = j->pitch;
  const int64_t count = j->a->width + 2 * halo, p = row * pitch + halo, q = p + dy * pitch;
  // p's window holds q up to dx = `last_held`, and q's holds p from `first_holder` on.
  const int64_t last_held = dy <= after ? after : -halo - 1;
  const int64_t first = dy == 0 ? 1 : dy <= after ? -halo : -after;
  const int64_t first_holder = pcops_max(first, -after);
  const real *own = b->pixels[side == 1], *other = b->pixels[side != 1], *upstream = b->upstream;
  real *sums = b->sums, *pairs = b->pairs + halo * pitch + halo;
  const vreal eps = vsplat((real)j->a->eps), zero = vsplat(0);
  FOR_VECTORS(x, count) {
    const vreal own_here = vload(own + p + x), other_here = vload(other + p + x);
    const vreal grad_here = side == LOSS ? zero : vload(upstream + p + x);
    vreal sum = zero;
    for (int64_t dx = first; dx <= halo; dx++) {
      const vreal e = own_here - vload(own + q + x + dx), root = census_root(e, eps);
      const vreal t = other_here - vload(other + q + x + dx);
      const vreal gap = squared || side == LOSS ? e * root - t * census_root(t, eps) : e - t;
      vreal term = vpenalty(squared, gap);
      if (side != LOSS) {
        vreal weight = dx >= first_holder ? vload(upstream + q + x + dx) : zero;
        if (dx <= last_held) weight += grad_here;
        term = vpenalty_slope(squared, gap) * (root * root * root) * weight;
      }
      if (side != LOSS || dx <= last_held) sum += term;
      vstore(pairs + dx * pitch + x, term);
    }
    vadd_to(sums + p + x, sum);
  }
  FOR_VECTORS(x, count) {
    vreal sum = zero;
    for (int64_t dx = side == LOSS ? first_holder : first; dx <= halo; dx++)
      sum += vload(pairs + dx * (pitch - 1) + x);
    vadd_to(sums + q + x, side == LOSS ? sum : -sum);
  }
}

static void load_pair(const job* j, const band* b, int64_t plane) {
  for (int64_t i = 0; i < b->rows + 2 * j->halo; i++) {
    for (int s = 0; s < 2; s++) load_padded(j, b, b->pixels[s] + i * j->pitch, s, plane, i);
  }
}

// Adds each pair that has a pixel in the band to b->sums.
static void add_census(const job* j, const band* b, int side) {
  const bool squared = is_squared(j->a->kind);
  for (int64_t i = 0; i < j->halo + b->rows; i++) {
    for (int64_t dy = pcops_max(j->halo - i, 0); dy <= j->halo; dy++) {
      if (side == LOSS && squared) add_pairs(j, b, i, dy, LOSS, true);
      if (side == LOSS && !squared) add_pairs(j, b, i, dy, LOSS, false);
      if (side != LOSS && squared) add_pairs(j, b, i, dy, side, true);
      if (side != LOSS && !squared) add_pairs(j, b, i, dy, side, false);
    }
  }
}

static real* census_row(const job* j, const band* b, int64_t y) {
  return b->sums + (j->halo + y) * j->pitch + 2 * j->halo;
}

static void census_loss(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  fill_row(b->sums, 0, j->area);
  for (int64_t c = 0; c < a->channels; c++) {
    load_pair(j, b, b->image * a->channels + c);
    add_census(j, b, LOSS);
  }
  for (int64_t y = 0; y < b->rows; y++) {
    const int64_t first = first_pixel(j, b, b->image) + y * a->width;
    store_scaled(j, a->loss, first, census_row(j, b, y), loss_scale(a));
  }
}

// Gives the border's pixels the gradients of their copies in the padding.
static void fold_padding(const job* j, const band* b) {
  const int64_t halo = j->halo, width = j->a->width, last = b->rows - 1;
  for (int64_t i = 1; i <= halo; i++) {
    for (int64_t x = -halo; b->y == 0 && x < width + halo; x++)
      census_row(j, b, 0)[x] += census_row(j, b, -i)[x];
    for (int64_t x = -halo; b->y + b->rows == j->a->height && x < width + halo; x++)
      census_row(j, b, last)[x] += census_row(j, b, last + i)[x];
  }
  for (int64_t y = 0; y <= last; y++) {
    real* row = census_row(j, b, y);
    for (int64_t i = 1; i <= halo; i++) {
      row[0] += row[-i];
      row[width - 1] += row[width - 1 + i];
    }
  }
}

static void census_gradient(const job* j, const band* b) {
  const pcops_photometric_args* a = j->a;
  load_upstream(j, b);
  for (int64_t plane = b->image * a->channels; plane < (b->image + 1) * a->channels; plane++) {
    load_pair(j, b, plane);
    for (int s = 0; s < 2; s++) {
      if (!a->grads[s]) continue;
      fill_row(b->sums, 0, j->area);
      add_census(j, b, s);
      fold_padding(j, b);
      for (int64_t y = 0; y < b->rows; y++) {
        const int64_t first = first_pixel(j, b, plane) + y * a->width;
        store_scaled(j, a->grads[s], first, census_row(j, b, y), gradient_scale(a));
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

// Bands pair each pixel with the others in its window. A census window of one has none, yet must
// turn a pixel that is not finite into NaN.
static bool can_run(pcops_kernel kernel, const pcops_photometric_args* a) {
  return kernel == CPU_PHOTOMETRIC_PIXELS || a->block > 1 || !is_census(a->kind);
}

// Bands pay for their padding, so a block far larger than the image goes pixel by pixel.
static pcops_kernel fastest(const pcops_photometric_args* a) {
  enum { MOST_BLOCK_PER_SIDE = 4 };
  if (!can_run(CPU_PHOTOMETRIC_BANDS, a)) return CPU_PHOTOMETRIC_PIXELS;
  return a->block / MOST_BLOCK_PER_SIDE > pcops_min(a->height, a->width) ? CPU_PHOTOMETRIC_PIXELS
                                                                         : CPU_PHOTOMETRIC_BANDS;
}

static pcops_status run(pcops_context* ctx, const pcops_photometric_args* a, bool backward) {
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, a);
  pcops_note_kernel(kernel);
  if (kernel == CPU_PHOTOMETRIC_PIXELS) {
    const int64_t pixels = a->batch * (backward ? a->channels : 1) * a->height * a->width;
    pcops_parallel(ctx, pixels, 64, backward ? gradient_pixels : loss_pixels, (void*)a);
    return PCOPS_OK;
  }
  job j = {.a = a, .halo = a->block / 2};
  j.pitch = row_pitch(a->width + 4 * j.halo);
  j.area = (pcops_min(BAND, a->height) + 2 * j.halo) * j.pitch;
  const int64_t tasks = a->batch * pcops_ceil_div(a->height, BAND);
  const int64_t size = pcops_min(ctx->threads, tasks) * ARRAYS * j.area;
  PCOPS_TRY_ALLOCATE(ctx, j.workspace, size + LANES);
  fill_row(j.workspace, 0, size + LANES);
  // Aligns the column at which most loops start.
  j.workspace += is_census(a->kind) ? LANES - 1 - (j.halo + LANES - 1) % LANES : 0;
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
