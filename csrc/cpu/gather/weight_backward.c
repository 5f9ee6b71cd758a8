// The gradient of interpolation's weights.
//
// Variants: f32 f64 f16 bf16
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "cpu/gather/indices.h"

enum { MIN_TASK_TERMS = 1 << 15, ROWS = 8 };

typedef struct {
  const pcops_gather_args* a;
  const int32_t* idx;
} job;

// Adds the terms of `rows` channels from `row` on. A constant count unrolls them.
PCOPS_INLINE void add_rows(const job* j, int64_t row, int rows, int64_t begin, int64_t end) {
  const int64_t n = j->a->points, columns = j->a->columns, k = j->a->neighbors;
  const int64_t first_column = row / j->a->channels * columns;
  const scalar* features = (const scalar*)j->a->features + row * n;
  const scalar* grad = (const scalar*)j->a->grad + row * columns;
  real* out = j->a->out;
  for (int64_t column = begin; column < end; column++) {
    real g[ROWS];
    for (int c = 0; c < rows; c++) g[c] = widen(grad[c * columns + column - first_column]);
    for (int64_t e = column * k; e < (column + 1) * k; e++) {
      if (j->idx[e] < 0) continue;
      real sum = 0;
      for (int c = 0; c < rows; c++) sum += g[c] * widen(features[c * n + j->idx[e]]);
      out[e] += sum;
    }
  }
}

// `begin` and `end` count the columns of the whole batch.
static void multiply_columns(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const pcops_gather_args* a = j->a;
  memset((real*)a->out + begin * a->neighbors, 0, (end - begin) * a->neighbors * sizeof(real));
  for (int64_t b = begin / a->columns; a->points > 0 && b * a->columns < end; b++) {
    const int64_t from = pcops_max(begin, b * a->columns);
    const int64_t to = pcops_min(end, (b + 1) * a->columns);
    int64_t c = 0;
    for (; c + ROWS <= a->channels; c += ROWS) add_rows(j, b * a->channels + c, ROWS, from, to);
    for (; c < a->channels; c++) add_rows(j, b * a->channels + c, 1, from, to);
  }
}

pcops_status PCOPS_VARIANT(pcops_gather_weight_backward)(pcops_context* ctx,
                                                         const pcops_gather_args* a) {
  job j = {a, NULL};
  PCOPS_TRY(pcops_checked_indices(ctx, a, &j.idx));
  // Long tasks reuse a feature row while it is in cache.
  const int64_t columns = a->batch * a->columns;
  const int64_t shortest = MIN_TASK_TERMS / a->neighbors / pcops_max(a->channels, 1);
  const int64_t grain = pcops_max(pcops_ceil_div(columns, 2 * ctx->threads), shortest);
  pcops_parallel(ctx, columns, grain, multiply_columns, &j);
  return PCOPS_OK;
}
