// The gradient of the squared distances to neighbours.
//
// Variants: f32 f64
#include "common/neighbors/search.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

typedef struct {
  const pcops_knn_backward_args* args;
  pcops_fault_flag fault;
} job;

// Adds the terms of one query's neighbours to its own gradient or to theirs.
PCOPS_INLINE void pull(const job* work, int64_t b, int64_t row, int64_t dim, bool to_points) {
  const pcops_knn_backward_args* args = work->args;
  const int64_t first = cloud_first_row(&args->pairs.points, b),
                n = cloud_rows(&args->pairs.points, b);
  const real* query = (const real*)args->pairs.query.data + row * dim;
  for (int64_t slot = row * args->k; slot < (row + 1) * args->k; slot++) {
    const int64_t index = pcops_checked_index(pcops_index_at(args->idx, slot), n, work->fault);
    if (index < 0) continue;
    const real scale =
        (real)(to_points ? -2 : 2) * ((const real*)args->grad)[args->grad_per_cloud ? b : slot];
    const int64_t offset = (first + index) * dim;
    const real* neighbor = (const real*)args->pairs.points.data + offset;
    real* sum = to_points ? (real*)args->grad_points + offset : (real*)args->grad_query + row * dim;
    for (int64_t d = 0; d < dim; d++) sum[d] += scale * (query[d] - neighbor[d]);
  }
}

static void pull_queries(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const int64_t dim = work->args->pairs.dim;
  memset((real*)work->args->grad_query + begin * dim, 0,
         (size_t)((end - begin) * dim) * sizeof(real));
  for (int64_t row = begin; row < end; row++)
    pull(work, cloud_of_row(&work->args->pairs.query, row), row, dim, false);
}

// One thread takes a whole cloud, which fixes the order of every sum.
static void pull_points(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_cloud_pairs* pairs = &work->args->pairs;
  for (int64_t b = begin; b < end; b++) {
    memset((real*)work->args->grad_points + cloud_first_row(&pairs->points, b) * pairs->dim, 0,
           (size_t)(cloud_rows(&pairs->points, b) * pairs->dim) * sizeof(real));
    const int64_t last = cloud_first_row(&pairs->query, b + 1);
    for (int64_t row = cloud_first_row(&pairs->query, b); row < last; row++)
      pull(work, b, row, pairs->dim, true);
  }
}

pcops_status PCOPS_VARIANT(pcops_knn_backward)(pcops_context* ctx,
                                               const pcops_knn_backward_args* args) {
  job work = {args, ctx->fault};
  const int64_t batch = args->pairs.batch, m = args->pairs.query.size;
  const int64_t rows_per_chunk = 16384 / ((args->k + 1) * args->pairs.dim);
  if (args->grad_query) pcops_parallel(ctx, batch * m, rows_per_chunk, pull_queries, &work);
  if (args->grad_points) pcops_parallel(ctx, batch, rows_per_chunk / (m + 1), pull_points, &work);
  return PCOPS_OK;
}
