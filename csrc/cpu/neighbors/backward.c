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
  const pcops_clouds* points = &args->pairs.points;
  const int64_t first = cloud_first_row(points, b), n = cloud_rows(points, b);
  const int64_t first_index = cloud_first_index(points, b);
  const real* query = (const real*)args->pairs.query.data + row * dim;
  for (int64_t slot = row * args->k; slot < (row + 1) * args->k; slot++) {
    const int64_t index =
        pcops_neighbor_in_cloud(pcops_index_at(args->idx, slot), first_index, n, work->fault);
    if (index < 0) continue;
    const real scale =
        (real)(to_points ? -2 : 2) * ((const real*)args->grad)[args->grad_per_cloud ? b : slot];
    const int64_t offset = (first + index) * dim;
    const real* neighbor = (const real*)args->pairs.points.data + offset;
    real* sum = to_points ? (real*)args->grad_points + offset : (real*)args->grad_query + row * dim;
    for (int64_t d = 0; d < dim; d++) sum[d] += scale * (query[d] - neighbor[d]);
  }
}

// Starts the gradient of some rows of cloud b at 0, or at NaN if the whole cloud's weight is that.
static void clear(const pcops_knn_backward_args* args, int64_t b, real* sums, int64_t rows) {
  const bool diverged = args->grad_per_cloud && isnan(((const real*)args->grad)[b]);
  for (int64_t i = 0; i < rows * args->pairs.dim; i++) sums[i] = diverged ? NAN : 0;
}

static void pull_queries(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_cloud_pairs* pairs = &work->args->pairs;
  for (int64_t row = begin; row < end;) {
    const int64_t b = cloud_of_row(&pairs->query, pairs->batch, row);
    const int64_t last = pcops_min(end, cloud_first_row(&pairs->query, b + 1));
    clear(work->args, b, (real*)work->args->grad_query + row * pairs->dim, last - row);
    for (; row < last; row++) pull(work, b, row, pairs->dim, false);
  }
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
  if (args->grad_query)
    pcops_parallel(ctx, clouds_rows(&args->pairs.query, batch), rows_per_chunk, pull_queries,
                   &work);
  if (args->grad_points) pcops_parallel(ctx, batch, rows_per_chunk / (m + 1), pull_points, &work);
  return PCOPS_OK;
}
