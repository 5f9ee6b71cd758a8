// The features' gradient: a scatter-add in which each thread owns its channels.
//
// Variants: f32 f64 f16 bf16
#include "common/gather/kernels.h"
#include "cpu/base/pages.h"
#include "cpu/gather/gather.h"

static void add_terms(real* sums, const task* t, const scalar* grad, int64_t start, int64_t k) {
  const int64_t copies = t->weight ? 0 : t->end * k;
  UNROLLED for (int64_t m = 0; m < copies; m++) {
    if (t->idx[m] >= 0) sums[t->idx[m]] += widen(grad[start + m]);
  }
  for (int64_t m = 0; t->weight && m < t->end; m++) {
    for (int64_t e = m * k; e < (m + 1) * k; e++) {
      if (t->idx[e] >= 0) sums[t->idx[e]] += t->weight[e] * widen(grad[start + m]);
    }
  }
}

static void widen_row(real* sums, const scalar* out, int64_t n) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) vstore(sums + i, vwiden(out + i));
  for (; i < n; i++) sums[i] = widen(out[i]);
}

static void narrow_row(scalar* out, const real* sums, int64_t n) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) vnarrow(out + i, vload(sums + i));
  for (; i < n; i++) out[i] = narrow(sums[i]);
}

// Half types are summed in a wide row: where terms are few, only at the points that have any.
static void scatter_by_rows(void* state, int64_t begin, int64_t end, int worker) {
  const plan* p = state;
  const pcops_gather_args* a = p->a;
  const int64_t n = a->points;
  for (int64_t number = begin; number < end; number++) {
    const task t = task_at(p, number);
    const int64_t start = t.row * a->columns;
    scalar* out = (scalar*)a->out + t.row * n;
    if (!a->accumulate) memset(out, 0, n * sizeof *out);
    if (sizeof(scalar) == sizeof(real)) {
      add_terms((real*)out, &t, a->grad, start, a->neighbors);
      continue;
    }
    real* sums = p->sums + worker * n;
    const int64_t entries = a->columns * a->neighbors;
    if (entries >= n / 8) {
      widen_row(sums, out, n);
      add_terms(sums, &t, a->grad, start, a->neighbors);
      narrow_row(out, sums, n);
      continue;
    }
    for (int64_t e = 0; e < entries; e++) {
      if (t.idx[e] >= 0) sums[t.idx[e]] = widen(out[t.idx[e]]);
    }
    add_terms(sums, &t, a->grad, start, a->neighbors);
    for (int64_t e = 0; e < entries; e++) {
      if (t.idx[e] >= 0) out[t.idx[e]] = narrow(sums[t.idx[e]]);
    }
  }
}

static void scatter_by_lanes(void* state, int64_t begin, int64_t end, int worker) {
  const plan* p = state;
  const int64_t n = p->a->points, stride = p->a->columns, k = p->a->neighbors;
  vreal* table = table_of(p, worker);
  for (int64_t number = begin; number < end; number++) {
    const task t = task_at(p, number);
    const scalar* grad = (const scalar*)p->a->grad + t.row * stride;
    scalar* out = (scalar*)p->a->out + t.row * n;
    if (p->a->accumulate) {
      load_columns(table, out, n, t.channels, n);
    } else {
      memset(table, 0, n * sizeof(vreal));
    }
    for (int64_t m = 0; m < t.end; m += RUN) {
      vreal columns[RUN];
      const int64_t count = pcops_min(RUN, t.end - m);
      load_columns(columns, grad + m, stride, t.channels, count);
      // Terms without an index pile up in table[-1], which is never stored.
      for (int64_t j = 0; !t.weight && j < count; j++) table[t.idx[m + j]] += columns[j];
      for (int64_t j = 0, e = m * k; t.weight && j < count; j++) {
        for (; e < (m + j + 1) * k; e++) table[t.idx[e]] += t.weight[e] * columns[j];
      }
    }
    store_columns(table, out, n, t.channels, n);
  }
}

pcops_status PCOPS_VARIANT(pcops_gather_backward)(pcops_context* ctx, const pcops_gather_args* a) {
  plan p = {.a = a};
  pcops_prefer_huge_pages(a->out, a->batch * a->channels * a->points * (int64_t)sizeof(scalar));
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest_gradient, can_run, a, ctx->threads);
  pcops_note_kernel(kernel);
  if (kernel == CPU_GATHER_BACKWARD_LANES) {
    PCOPS_TRY_ALLOCATE(ctx, p.tables, ctx->threads * (a->points + 1));
    return run(ctx, &p, LANES, 1, scatter_by_lanes);
  }
  if (sizeof(scalar) < sizeof(real)) PCOPS_TRY_ALLOCATE(ctx, p.sums, ctx->threads * a->points);
  return run(ctx, &p, 1, 1, scatter_by_rows);
}
