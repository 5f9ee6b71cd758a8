// Checks and dispatches the neighbour searches, and composes the chamfer distance from them.
#include "common/neighbors/search.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_knn, pcops_knn, pcops_knn_args)
PCOPS_DISPATCHER(run_knn_features, pcops_knn_features, pcops_knn_args)
PCOPS_DISPATCHER(run_ball_query, pcops_ball_query, pcops_ball_query_args)
PCOPS_DISPATCHER(run_knn_backward, pcops_knn_backward, pcops_knn_backward_args)
PCOPS_DISPATCHER(run_mutual_nearest, pcops_mutual_nearest, pcops_mutual_nearest_args)
PCOPS_DISPATCHER(run_chamfer_mean, pcops_chamfer_mean, pcops_chamfer_mean_args)

static bool countable(int64_t batch, int64_t size) {
  return size >= 0 && size <= INT32_MAX / pcops_max(batch, 1);
}

static pcops_status validate(pcops_context* ctx, const pcops_cloud_pairs* pairs, int64_t k) {
  if (pairs->dtype != PCOPS_F32 && pairs->dtype != PCOPS_F64) {
    return pcops_fail(ctx, PCOPS_INVALID_TYPE, "points must be float32 or float64");
  }
  PCOPS_REQUIRE(ctx, pairs->batch >= 0 && pairs->batch <= INT32_MAX, "B must be below 2^31");
  PCOPS_REQUIRE(ctx, pairs->dim >= 1 && pairs->dim <= INT32_MAX,
                "points must have from 1 to 2^31 - 1 coordinates");
  PCOPS_REQUIRE(ctx, k >= 0 && k <= INT32_MAX, "k must be from 0 to 2^31 - 1");
  PCOPS_REQUIRE(
      ctx,
      countable(pairs->batch, pairs->query.size) && countable(pairs->batch, pairs->points.size),
      "a batch must hold fewer than 2^31 points");
  return PCOPS_OK;
}

pcops_status pcops_knn(pcops_context* ctx, const pcops_knn_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  PCOPS_TRY(validate(ctx, pairs, args->k));
  if (pairs->batch * pairs->query.size == 0 || args->k == 0) return PCOPS_OK;
  return (pairs->dim <= 3 ? run_knn : run_knn_features)(ctx, args, pairs->dtype);
}

pcops_status pcops_ball_query(pcops_context* ctx, const pcops_ball_query_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  PCOPS_TRY(validate(ctx, pairs, args->k));
  PCOPS_REQUIRE(ctx, pairs->dim == 3, "points must have 3 coordinates");
  PCOPS_REQUIRE(ctx, args->radius >= 0, "radius must be a number that is not negative");
  PCOPS_REQUIRE(ctx, args->min_radius >= 0 && args->min_radius <= args->radius,
                "min_radius must be from 0 to radius");
  if (pairs->batch * pairs->query.size == 0 || args->k == 0) return PCOPS_OK;
  return run_ball_query(ctx, args, pairs->dtype);
}

pcops_status pcops_knn_backward(pcops_context* ctx, const pcops_knn_backward_args* args) {
  PCOPS_TRY(validate(ctx, &args->pairs, args->k));
  if (!args->grad_query && !args->grad_points) return PCOPS_OK;
  return args->pairs.batch == 0 ? PCOPS_OK : run_knn_backward(ctx, args, args->pairs.dtype);
}

pcops_status pcops_chamfer(pcops_context* ctx, const pcops_chamfer_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  PCOPS_TRY(validate(ctx, pairs, 1));
  if (pairs->batch == 0) return PCOPS_OK;
  const int64_t column_bytes = pairs->batch * pcops_dtype_size(pairs->dtype);
  char* dist2 = NULL;
  PCOPS_TRY_ALLOCATE(ctx, dist2, column_bytes * (pairs->query.size + pairs->points.size));
  const pcops_chamfer_mean_args mean = {*args, {dist2, dist2 + column_bytes * pairs->query.size}};
  const pcops_cloud_pairs swapped = {pairs->batch, pairs->dim, pairs->dtype, pairs->points,
                                     pairs->query};
  const pcops_mutual_nearest_args both = {
      {{*pairs, 1, mean.dist2[0], args->idx[0]}, {swapped, 1, mean.dist2[1], args->idx[1]}}};
  if (pairs->dim <= 3 && pairs->query.size > 0 && pairs->points.size > 0) {
    PCOPS_TRY(run_mutual_nearest(ctx, &both, pairs->dtype));
  } else {
    PCOPS_TRY(pcops_knn(ctx, &both.from[0]));
    PCOPS_TRY(pcops_knn(ctx, &both.from[1]));
  }
  return run_chamfer_mean(ctx, &mean, pairs->dtype);
}
