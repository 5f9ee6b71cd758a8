// Furthest point sampling from a matrix of distances, a thread to a matrix.
//
// Variants: f32 f64
#include "pcops/compat/mmcv.h"
#include "common/compat/tie_order.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { POLL_SAMPLES = 256 };

typedef struct {
  const pcops_context* ctx;
  const pcops_mmcv_sample_with_dist_args* args;
  real* nearest;  // (workers, n)
} job;

static int64_t lower_and_pick(real* restrict nearest, const real* restrict row, int64_t n) {
  for (int64_t i = 0; i < n; i++) nearest[i] = row[i] < nearest[i] ? row[i] : nearest[i];
  const tie_order order = tie_order_of(n, TIE_MOST_THREADS);
  uint32_t best = 0;
  for (uint32_t i = 1; i < n; i++) {
    if (nearest[i] < nearest[best]) continue;
    if (nearest[i] > nearest[best] || tie_key(order, i) < tie_key(order, best)) {
      best = i;
    }
  }
  return best;
}

static void sample_matrices(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const pcops_mmcv_sample_with_dist_args* a = work->args;
  real* nearest = work->nearest + worker * a->n;
  for (int64_t b = begin; b < end; b++) {
    for (int64_t i = 0; i < a->n; i++) nearest[i] = INFINITY;
    int64_t last = a->n > 0 ? 0 : -1;
    for (int64_t m = 0; m < a->samples; m++) {
      if ((m + 1) % POLL_SAMPLES == 0 && pcops_stopped(work->ctx)) return;
      a->out[b * a->samples + m] = last;
      if (last < 0) continue;
      last = lower_and_pick(nearest, (const real*)a->dist + (b * a->n + last) * a->n, a->n);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_mmcv_sample_with_dist)(pcops_context* ctx,
                                                        const pcops_mmcv_sample_with_dist_args* a) {
  job work = {.ctx = ctx, .args = a};
  PCOPS_TRY_ALLOCATE(ctx, work.nearest, pcops_min(ctx->threads, a->batch) * a->n);
  pcops_parallel(ctx, a->batch, 1, sample_matrices, &work);
  return PCOPS_OK;
}
