// The softmax over segments and its gradient: one pass for each segment's sums, one for the rows.
//
// Variants: f32 f64 f16 bf16
#include <float.h>

#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/rows/channels.h"
#include "cpu/rows/segments.h"
#include "pcops/rows.h"

enum { RUN = 64, CHUNK_ELEMENTS = 1 << 15 };

// With e = exp(x - peak) for each term x, `mass` is the sum of e, and `moment` that of e * grad.
typedef struct {
  vreal peak, mass, moment;
} sums;

typedef struct {
  pcops_segment_softmax_args a;
  segment_list list;
  pcops_fault_flag fault;
  int64_t vectors;
  // For each segment, `parts` rows: the peak, 1 / mass and, for a gradient, moment / mass.
  real* summaries;
  int64_t parts;
} job;

// exp(x) for x <= 0 or NaN, as 2^n times the Taylor series of x - n ln 2. Results that would be
// subnormal are 0.
PCOPS_INLINE vreal vexp(vreal x) {
  static const double kInverseFactorials[] = {1,
                                              1,
                                              1. / 2,
                                              1. / 6,
                                              1. / 24,
                                              1. / 120,
                                              1. / 720,
                                              1. / 5040,
                                              1. / 40320,
                                              1. / 362880,
                                              1. / 3628800,
                                              1. / 39916800,
                                              1. / 479001600,
                                              1. / 6227020800};
  // Adding `shifter` rounds to an integer, and leaves it with the exponent's bias in the low bits.
  const vreal shifter = vsplat(BY_REAL(0x1.8p23F + 127, 0x1.8p52 + 1023));
  const vreal shifted = vmuladd(x, vsplat((real)1.4426950408889634), shifter),
              n = shifted - shifter;
  vreal r = vmuladd(n, vsplat(-BY_REAL(0.693359375F, 6.93147180369123816490e-01)), x);
  r = vmuladd(n, vsplat(-BY_REAL(-2.12194440e-4F, 1.90821492927058770002e-10)), r);
  vreal series = vsplat((real)kInverseFactorials[BY_REAL(7, 13)]);
  for (int i = BY_REAL(7, 13) - 1; i >= 0; i--)
    series = vmuladd(series, r, vsplat((real)kInverseFactorials[i]));
  const vreal power = (vreal)(((vint)shifted & BY_REAL(0xff, 0x3ff)) << BY_REAL(23, 52));
  return vselect(vlt(x, vsplat(BY_REAL(-87.0F, -708.0))), vsplat(0), series * power);
}

PCOPS_INLINE vreal load_at(const job* w, const void* feats, int64_t row, int64_t c) {
  return vwiden_up_to((const scalar*)feats + row * w->a.channels + c, w->a.channels - c);
}

PCOPS_INLINE sums merged(sums a, sums b) {
  const vreal peak = vmax(a.peak, b.peak), of_a = vexp(a.peak - peak), of_b = vexp(b.peak - peak);
  return (sums){peak, a.mass * of_a + b.mass * of_b, a.moment * of_a + b.moment * of_b};
}

// The peak starts finite, so that -inf alone gives a mass of 0 and no NaN.
PCOPS_INLINE sums sum_run(const job* w, int64_t first, int64_t last, int64_t c) {
  sums run = {vsplat(-BY_REAL(FLT_MAX, DBL_MAX)), vsplat(0), vsplat(0)};
  for (int64_t place = first; place < last; place++) {
    run.peak = vmax(load_at(w, w->a.in, entry_at(&w->list, place), c), run.peak);
  }
  for (int64_t place = first; place < last; place++) {
    const int64_t row = entry_at(&w->list, place);
    const vreal e = vexp(load_at(w, w->a.in, row, c) - run.peak);
    run.mass += e;
    if (w->a.grad) run.moment = vmuladd(e, load_at(w, w->a.grad, row, c), run.moment);
  }
  return run;
}

static int32_t take(const void* state, int64_t segment, int64_t begin, int64_t end, void* total) {
  (void)segment;
  const job* work = state;
  sums* totals = total;
  for (int64_t first = begin; first == begin || first < end; first += RUN) {
    for (int64_t v = 0; v < work->vectors; v++) {
      const sums run = sum_run(work, first, pcops_min(first + RUN, end), v * LANES);
      totals[v] = first == begin ? run : merged(totals[v], run);
    }
  }
  return (int32_t)(end - begin);
}

static void merge(const void* state, void* total, const void* later) {
  sums* totals = total;
  for (int64_t v = 0; v < ((const job*)state)->vectors; v++)
    totals[v] = merged(totals[v], ((const sums*)later)[v]);
}

static void store(const void* state, int64_t segment, int32_t terms, const void* total) {
  (void)terms;
  const job* work = state;
  const int64_t channels = work->a.channels;
  real* summary = work->summaries + segment * work->parts * channels;
  const sums* totals = total;
  for (int64_t c = 0; c < channels; c += LANES, totals++) {
    const vreal parts[] = {totals->peak, 1 / totals->mass, totals->moment / totals->mass};
    for (int part = 0; part < work->parts; part++) {
      if (channels - c >= LANES) {
        vstore(summary + part * channels + c, parts[part]);
      } else {
        for (int i = 0; c + i < channels; i++) summary[part * channels + c + i] = parts[part][i];
      }
    }
  }
}

static void normalize(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job w = *(const job*)state;
  const int64_t channels = w.a.channels;
  for (int64_t row = begin; row < end; row++) {
    scalar* out = (scalar*)w.a.out + row * channels;
    const int64_t segment =
        pcops_checked_index(pcops_index_at(w.a.index, row), w.a.segments, w.fault);
    if (segment < 0) {
      memset(out, 0, (size_t)channels * sizeof *out);
      continue;
    }
    const real* summary = w.summaries + segment * w.parts * channels;
    for (int64_t c = 0; c < channels; c += LANES) {
      vreal y =
          vexp(load_at(&w, w.a.in, row, c) - vload(summary + c)) * vload(summary + channels + c);
      if (w.a.grad) y *= load_at(&w, w.a.grad, row, c) - vload(summary + 2 * channels + c);
      vnarrow_up_to(out + c, y, channels - c);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_segment_softmax)(pcops_context* ctx,
                                                  const pcops_segment_softmax_args* a) {
  job work = {.a = *a,
              .fault = ctx->fault,
              .vectors = pcops_ceil_div(a->channels, LANES),
              .parts = a->grad ? 3 : 2};
  const grouping groups = {a->rows, a->segments, a->index, a->ptr, false};
  PCOPS_TRY(pcops_list_segments(ctx, &groups, &work.list));
  // A vector of room at the end lets `normalize` load whole ones.
  const int64_t count = a->segments * work.parts * a->channels;
  PCOPS_TRY_ALLOCATE(ctx, work.summaries, count + LANES);
  vstore(work.summaries + count, vsplat(0));
  pcops_prefer_huge_pages(work.summaries, count * (int64_t)sizeof(real));
  const reduction how = {work.vectors * (int64_t)sizeof(sums), take, merge, store};
  PCOPS_TRY(pcops_reduce_segments(ctx, &work.list, &how, &work));
  pcops_prefer_huge_pages(a->out, a->rows * a->channels * (int64_t)sizeof(scalar));
  pcops_parallel(ctx, a->rows, CHUNK_ELEMENTS / (work.vectors * LANES), normalize, &work);
  return PCOPS_OK;
}
