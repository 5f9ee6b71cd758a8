// Batch normalisation of rows, with channels in the vector lanes.
//
// Variants: f32 f64 f16 bf16
#include "common/rows/batch_norm.h"
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/rows/channels.h"

// Sums are made for fixed chunks of rows and added in order, whichever thread made them.
enum { CHUNK_ROWS = 256 };
// A chunk's moments are taken about the mean of its first rows. Wherever an outlier stands, that
// makes their squares at most CHUNK_ROWS / CENTRE_ROWS times those about the chunk's own mean.
enum { CENTRE_ROWS = 32 };

// Arrays over the channels are `padded` long.
typedef struct {
  const void* args;
  int64_t rows, channels, padded, chunk_rows;
  pcops_row_mask mask;
  real *mean, *scale, *bias, *offset, *slope;
  real* sums;  // for each chunk, the arrays below
} job;

// The gradient has only the two sums. COUNT has one element.
enum { SUM, PRODUCTS, CENTRE, COUNT, CHUNK_ARRAYS };

static pcops_status start_job(pcops_context* ctx, job* work, bool sums) {
  const int64_t padded = pcops_round_up(work->channels, LANES);
  work->chunk_rows = pcops_chunk_size(CHUNK_ROWS);
  const int64_t count =
      padded * (5 + (sums ? CHUNK_ARRAYS * pcops_ceil_div(work->rows, work->chunk_rows) : 0));
  PCOPS_TRY_ALLOCATE(ctx, work->mean, count);
  memset(work->mean, 0, (size_t)count * sizeof(real));
  work->padded = padded;
  work->scale = work->mean + padded;
  work->bias = work->scale + padded;
  work->offset = work->bias + padded;
  work->slope = work->offset + padded;
  work->sums = work->slope + padded;
  return PCOPS_OK;
}

static void load_coefficients(const pcops_batch_norm_args* a, const job* work) {
  for (int64_t c = 0; c < a->channels; c++) {
    const double deviation = sqrt(channel_value(a->variance, c, 1) + a->eps);
    work->mean[c] = (real)channel_value(a->mean, c, 0);
    work->scale[c] = (real)(channel_value(a->weight, c, 1) / deviation);
    work->bias[c] = (real)channel_value(a->bias, c, 0);
  }
}

static void prepare_output(const job* work, void* feats) {
  if (feats) pcops_prefer_huge_pages(feats, work->rows * work->channels * (int64_t)sizeof(scalar));
}

PCOPS_INLINE real* chunk_array(const job* work, int64_t chunk, int which) {
  return work->sums + (CHUNK_ARRAYS * chunk + which) * work->padded;
}

// Adds every chunk to `totals`, which has one for each channel.
static void add_chunks(const job* work, moments* restrict totals) {
  for (int64_t chunk = 0; chunk * work->chunk_rows < work->rows; chunk++) {
    const real count = *chunk_array(work, chunk, COUNT), *centre = chunk_array(work, chunk, CENTRE);
    const real *sum = chunk_array(work, chunk, SUM), *squares = chunk_array(work, chunk, PRODUCTS);
    for (int64_t c = 0; c < work->channels; c++)
      add_moments(totals + c, (moments){count, centre[c], sum[c], squares[c]});
  }
}

static double total(const job* work, int which, int64_t c) {
  double sum = 0;
  for (int64_t chunk = 0; chunk * work->chunk_rows < work->rows; chunk++) {
    sum += chunk_array(work, chunk, which)[c];
  }
  return sum;
}

PCOPS_INLINE vreal load_at(const job* w, const void* feats, int64_t row, int64_t c) {
  return vwiden_up_to((const scalar*)feats + row * w->channels + c, w->channels - c);
}

PCOPS_INLINE void store_at(const job* w, void* feats, int64_t row, int64_t c, vreal v) {
  vnarrow_up_to((scalar*)feats + row * w->channels + c, v, w->channels - c);
}

// Returns whether `row` is padding, and clears it in `feats` if so.
PCOPS_INLINE bool clear_padding(const job* w, void* feats, int64_t row) {
  if (!is_padding(w->mask, row)) return false;
  memset((scalar*)feats + row * w->channels, 0, w->channels * sizeof(scalar));
  return true;
}

// Adds `a` to one sum and `a * b` to the other.
PCOPS_INLINE void accumulate(const job* w, real* sums, vreal a, vreal b) {
  vstore(sums, vload(sums) + a);
  vstore(sums + w->padded, vmuladd(a, b, vload(sums + w->padded)));
}

PCOPS_INLINE vreal centred(const job* w, const void* in, int64_t row, int64_t c) {
  return load_at(w, in, row, c) - vload(w->mean + c);
}

PCOPS_INLINE vreal affine(const job* w, vreal x, int64_t c) {
  return vmuladd(x, vload(w->scale + c), vload(w->bias + c));
}

PCOPS_INLINE vreal where_positive(vreal gate, vreal v) {
  return vselect(vle(gate, vsplat(0)), vsplat(0), v);
}

// The mean of the first CENTRE_ROWS valid rows from `begin`, which is valid itself.
PCOPS_INLINE vreal centre_of(const job* w, const void* in, int64_t begin, int64_t end, int64_t c) {
  const vreal first = load_at(w, in, begin, c);
  vreal sum = {0};
  int count = 0;
  for (int64_t row = begin; row < end && count < CENTRE_ROWS; row++) {
    if (is_padding(w->mask, row)) continue;
    sum += load_at(w, in, row, c) - first;
    count++;
  }
  return first + sum / (real)count;
}

static void sum_moments(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job w = *(const job*)state;
  const void* in = ((const pcops_batch_statistics_args*)w.args)->in;
  const int64_t chunk = begin / w.chunk_rows;
  real *sums = chunk_array(&w, chunk, SUM), *centre = chunk_array(&w, chunk, CENTRE);
  int count = 0;
  for (int64_t row = begin; row < end; row++) {
    if (is_padding(w.mask, row)) continue;
    for (int64_t c = 0; count == 0 && c < w.channels; c += LANES)
      vstore(centre + c, centre_of(&w, in, row, end, c));
    count++;
    for (int64_t c = 0; c < w.channels; c += LANES) {
      const vreal x = load_at(&w, in, row, c) - vload(centre + c);
      accumulate(&w, sums + c, x, x);
    }
  }
  *chunk_array(&w, chunk, COUNT) = (real)count;
}

static void normalize(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job w = *(const job*)state;
  const pcops_batch_norm_args a = *(const pcops_batch_norm_args*)w.args;
  for (int64_t row = begin; row < end; row++) {
    if (clear_padding(&w, a.out, row)) continue;
    for (int64_t c = 0; c < w.channels; c += LANES) {
      vreal y = affine(&w, centred(&w, a.in, row, c), c);
      if (a.residual) y += load_at(&w, a.residual, row, c);
      store_at(&w, a.out, row, c, a.relu ? where_positive(y, y) : y);
    }
  }
}

static void sum_gradients(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job w = *(const job*)state;
  const pcops_batch_norm_backward_args a = *(const pcops_batch_norm_backward_args*)w.args;
  real* sums = chunk_array(&w, begin / w.chunk_rows, SUM);
  for (int64_t row = begin; row < end; row++) {
    if (a.grad_residual ? clear_padding(&w, a.grad_residual, row) : is_padding(w.mask, row))
      continue;
    for (int64_t c = 0; c < w.channels; c += LANES) {
      const vreal x = centred(&w, a.forward.in, row, c);
      vreal g = load_at(&w, a.grad_out, row, c);
      if (a.grad_residual) {
        g = where_positive(load_at(&w, a.forward.out, row, c), g);
        store_at(&w, a.grad_residual, row, c, g);
      } else if (a.forward.relu) {
        g = where_positive(affine(&w, x, c), g);
      }
      accumulate(&w, sums + c, g, x);
    }
  }
}

static void propagate(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job w = *(const job*)state;
  const pcops_batch_norm_backward_args a = second_pass(w.args);
  for (int64_t row = begin; row < end; row++) {
    if (clear_padding(&w, a.grad_in, row)) continue;
    for (int64_t c = 0; c < w.channels; c += LANES) {
      const vreal x = centred(&w, a.forward.in, row, c);
      vreal g = load_at(&w, a.grad_out, row, c);
      if (a.forward.relu) g = where_positive(affine(&w, x, c), g);
      if (a.own_statistics) g -= vmuladd(x, vload(w.slope + c), vload(w.offset + c));
      store_at(&w, a.grad_in, row, c, g * vload(w.scale + c));
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_batch_statistics)(pcops_context* ctx,
                                                   const pcops_batch_statistics_args* a) {
  job work = {.args = a, .rows = a->rows, .channels = a->channels, .mask = a->mask};
  PCOPS_TRY(start_job(ctx, &work, true));
  pcops_parallel(ctx, a->rows, work.chunk_rows, sum_moments, &work);
  moments* totals;
  PCOPS_TRY_ALLOCATE(ctx, totals, a->channels);
  for (int64_t c = 0; c < a->channels; c++) totals[c] = (moments){0};
  add_chunks(&work, totals);
  for (int64_t c = 0; c < a->channels; c++) totals[c] = about_mean(totals[c]);
  add_chunks(&work, totals);
  if (tracks_batch(a)) *a->batches = (int64_t)((uint64_t)*a->batches + 1);
  for (int64_t c = 0; c < a->channels; c++) finish_statistics(a, c, totals[c]);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_batch_norm)(pcops_context* ctx, const pcops_batch_norm_args* a) {
  job work = {.args = a, .rows = a->rows, .channels = a->channels, .mask = a->mask};
  PCOPS_TRY(start_job(ctx, &work, false));
  load_coefficients(a, &work);
  prepare_output(&work, a->out);
  pcops_parallel(ctx, a->rows, CHUNK_ROWS, normalize, &work);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_batch_norm_backward)(pcops_context* ctx,
                                                      const pcops_batch_norm_backward_args* a) {
  job work = {
      .args = a, .rows = a->forward.rows, .channels = a->forward.channels, .mask = a->forward.mask};
  PCOPS_TRY(start_job(ctx, &work, true));
  load_coefficients(&a->forward, &work);
  prepare_output(&work, a->grad_in);
  prepare_output(&work, a->grad_residual);
  pcops_parallel(ctx, work.rows, work.chunk_rows, sum_gradients, &work);
  for (int64_t c = 0; c < work.channels; c++) {
    const gradient_terms terms =
        finish_gradients(a, c, total(&work, SUM, c), total(&work, PRODUCTS, c));
    work.offset[c] = (real)terms.offset;
    work.slope[c] = (real)terms.slope;
  }
  pcops_parallel(ctx, work.rows, CHUNK_ROWS, propagate, &work);
  return PCOPS_OK;
}
