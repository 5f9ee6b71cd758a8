// The PointNet++ entry points: a native operator, with a conversion before or after it.
#include "common/compat/pointnet2.h"

#include "api/compat/sizes.h"
#include "api/sampling.h"
#include "common/sampling/starts.h"

PCOPS_DISPATCHER(run_pointnet2_rank, pcops_pointnet2_rank, pointnet2_sampling)
PCOPS_DISPATCHER(run_pointnet2_unrank, pcops_pointnet2_unrank, pointnet2_sampling)
PCOPS_DISPATCHER(run_pointnet2_pad, pcops_pointnet2_pad, pointnet2_balls)
PCOPS_DISPATCHER(run_pointnet2_finish, pcops_pointnet2_finish, pointnet2_neighbors)

pcops_status pcops_pointnet2_sample(pcops_context* ctx, const pcops_pointnet2_sample_args* args) {
  const int64_t batch = args->batch, n = args->n, m = args->m;
  PCOPS_TRY(validate_sizes(ctx, n, batch));
  PCOPS_TRY(validate_sizes(ctx, m, batch));
  PCOPS_TRY(validate_real(ctx, args->dtype));
  PCOPS_REQUIRE(ctx, args->threads >= 1 && args->threads <= TIE_MOST_THREADS,
                "threads must be from 1 to 1024");
  PCOPS_REQUIRE(ctx, !args->ptr.data == !args->sample_ptr.data, "ptr and sample_ptr go together");
  PCOPS_REQUIRE(ctx, !args->cluster || !args->skip_origin, "torch_cluster skips no point");
  sampling_args native = {.batch = batch,
                          .n = n,
                          .dims = args->cluster ? args->dims : 3,
                          .samples = m,
                          .dtype = args->dtype,
                          .starts = args->starts,
                          .start_count = 1,
                          .rows = n,
                          .ptr = args->ptr,
                          .sample_ptr = args->sample_ptr};
  PCOPS_TRY(pcops_open_sampling(ctx, &native));
  if (batch == 0 || m == 0) return PCOPS_OK;
  pointnet2_sampling work = {.call = *args,
                             .dims = native.dims,
                             .clouds = sampling_clouds(&native),
                             .outputs = sampling_outputs(&native)};
  // One allocation for all three arrays: at small sizes, each would cost as much as a launch.
  const int64_t copies = args->ptr.data ? 1 : batch, picks = elements(copies, m, 1);
  PCOPS_REQUIRE(ctx, elements(copies, n, 1) <= INT32_MAX, "there must be fewer than 2^31 points");
  const int64_t cloud_bytes = elements(copies, n, native.dims) * pcops_dtype_size(args->dtype);
  const int64_t cloud_words = pcops_ceil_div(cloud_bytes, 8);
  int64_t* words = NULL;
  PCOPS_TRY_ALLOCATE(ctx, words, cloud_words + picks + pcops_ceil_div(n, 2));
  native.points = work.ranked = words;
  native.out = work.picks = words + cloud_words;
  work.by_rank = (int32_t*)(work.picks + picks);
  if (n > 0) PCOPS_TRY(run_pointnet2_rank(ctx, &work, args->dtype));
  PCOPS_TRY(pcops_sample_opened(ctx, &native));
  return run_pointnet2_unrank(ctx, &work, args->dtype);
}

pcops_status pcops_pointnet2_ball_query(pcops_context* ctx,
                                        const pcops_pointnet2_ball_query_args* args) {
  int64_t slots = 0;
  PCOPS_TRY(count_slots(ctx, &args->pairs, args->k, &slots));
  pointnet2_balls work = {*args, NULL};
  PCOPS_TRY_ALLOCATE(ctx, work.idx, slots);
  const pcops_ball_query_args native = {
      args->pairs, args->k, args->min_radius, args->radius, args->keep_coincident, work.idx};
  PCOPS_TRY(pcops_ball_query(ctx, &native));
  return slots == 0 ? PCOPS_OK : run_pointnet2_pad(ctx, &work, args->pairs.dtype);
}

pcops_status pcops_pointnet2_knn(pcops_context* ctx, const pcops_pointnet2_knn_args* args) {
  int64_t slots = 0;
  PCOPS_TRY(count_slots(ctx, &args->pairs, args->k, &slots));
  PCOPS_REQUIRE(ctx, args->idx_dtype == PCOPS_I32 || args->idx_dtype == PCOPS_I64,
                "idx must be int32 or int64");
  pointnet2_neighbors work = {*args, args->dist, args->idx};
  if (args->transposed) {
    PCOPS_TRY_ALLOCATE(ctx, work.idx, 2 * slots);
    work.dist2 = work.idx + slots;
  } else if (args->idx_dtype != PCOPS_I64) {
    PCOPS_TRY_ALLOCATE(ctx, work.idx, slots);
  }
  const pcops_knn_args native = {args->pairs, args->k, work.dist2, work.idx};
  PCOPS_TRY(pcops_knn(ctx, &native));
  return slots == 0 ? PCOPS_OK : run_pointnet2_finish(ctx, &work, args->pairs.dtype);
}
