// Checks and dispatches the neighbour searches, and composes the chamfer distance from them.
#include "common/neighbors/search.h"

#include "api/clouds.h"
#include "api/dispatch.h"

PCOPS_DISPATCHER(run_knn, pcops_knn, pcops_knn_args)
PCOPS_DISPATCHER(run_search_features, pcops_search_features, pcops_search_args)
PCOPS_DISPATCHER(run_ball_query, pcops_ball_query, pcops_ball_query_args)
PCOPS_DISPATCHER(run_knn_backward, pcops_knn_backward, pcops_knn_backward_args)
PCOPS_DISPATCHER(run_mutual_nearest, pcops_mutual_nearest, pcops_mutual_nearest_args)
PCOPS_DISPATCHER(run_chamfer_mean, pcops_chamfer_mean, pcops_chamfer_mean_args)

static pcops_status open_pairs(pcops_context* ctx, pcops_cloud_pairs* pairs, int64_t k) {
  if (pairs->dtype != PCOPS_F32 && pairs->dtype != PCOPS_F64) {
    return pcops_fail(ctx, PCOPS_INVALID_TYPE, "points must be float32 or float64");
  }
  PCOPS_REQUIRE(ctx, pairs->batch >= 0 && pairs->batch <= INT32_MAX, "B must be below 2^31");
  PCOPS_REQUIRE(ctx, pairs->dim >= 1 && pairs->dim <= INT32_MAX,
                "points must have from 1 to 2^31 - 1 coordinates");
  PCOPS_REQUIRE(ctx, k >= 0 && k <= INT32_MAX, "k must be from 0 to 2^31 - 1");
  PCOPS_REQUIRE(ctx,
                countable(pairs->batch, &pairs->query) && countable(pairs->batch, &pairs->points),
                "a batch must hold fewer than 2^31 points");
  PCOPS_REQUIRE(ctx, clouds_are_packed(&pairs->query) == clouds_are_packed(&pairs->points),
                "both batches must have a ptr, or neither");
  return pcops_open_clouds(ctx, pairs->batch, &pairs->query, &pairs->points);
}

static pcops_status find_nearest(pcops_context* ctx, const pcops_knn_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  if (clouds_rows(&pairs->query, pairs->batch) == 0 || args->k == 0) return PCOPS_OK;
  if (pairs->dim <= 3) return run_knn(ctx, args, pairs->dtype);
  return run_search_features(ctx, &(pcops_search_args){.knn = *args}, pairs->dtype);
}

pcops_status pcops_knn(pcops_context* ctx, const pcops_knn_args* args) {
  pcops_knn_args a = *args;
  PCOPS_TRY(open_pairs(ctx, &a.pairs, a.k));
  return find_nearest(ctx, &a);
}

pcops_status pcops_ball_query(pcops_context* ctx, const pcops_ball_query_args* args) {
  pcops_ball_query_args a = *args;
  PCOPS_REQUIRE(ctx, a.radius >= 0, "radius must be a number that is not negative");
  PCOPS_REQUIRE(ctx, a.min_radius >= 0 && a.min_radius <= a.radius,
                "min_radius must be from 0 to radius");
  PCOPS_TRY(open_pairs(ctx, &a.pairs, a.k));
  if (clouds_rows(&a.pairs.query, a.pairs.batch) == 0 || a.k == 0) return PCOPS_OK;
  if (a.pairs.dim <= 3) return run_ball_query(ctx, &a, a.pairs.dtype);
  const pcops_search_args search = pcops_ball_search(&a);
  return run_search_features(ctx, &search, a.pairs.dtype);
}

pcops_status pcops_knn_backward(pcops_context* ctx, const pcops_knn_backward_args* args) {
  pcops_knn_backward_args a = *args;
  PCOPS_TRY(open_pairs(ctx, &a.pairs, a.k));
  if (a.pairs.batch == 0 || (!a.grad_query && !a.grad_points)) return PCOPS_OK;
  return run_knn_backward(ctx, &a, a.pairs.dtype);
}

pcops_status pcops_chamfer(pcops_context* ctx, const pcops_chamfer_args* args) {
  pcops_chamfer_mean_args mean = {.chamfer = *args};
  pcops_cloud_pairs* pairs = &mean.chamfer.pairs;
  PCOPS_TRY(open_pairs(ctx, pairs, 1));
  if (pairs->batch == 0) return PCOPS_OK;
  const int64_t m = clouds_rows(&pairs->query, pairs->batch);
  const int64_t n = clouds_rows(&pairs->points, pairs->batch);
  char* dist2 = NULL;
  PCOPS_TRY_ALLOCATE(ctx, dist2, (m + n) * pcops_dtype_size(pairs->dtype));
  mean.dist2[0] = dist2;
  mean.dist2[1] = dist2 + m * pcops_dtype_size(pairs->dtype);
  const pcops_cloud_pairs swapped = {pairs->batch, pairs->dim, pairs->dtype, pairs->points,
                                     pairs->query};
  const pcops_mutual_nearest_args both = {
      {{*pairs, 1, mean.dist2[0], args->idx[0]}, {swapped, 1, mean.dist2[1], args->idx[1]}}};
  if (pairs->dim <= 3 && m > 0 && n > 0) {
    PCOPS_TRY(run_mutual_nearest(ctx, &both, pairs->dtype));
  } else {
    PCOPS_TRY(find_nearest(ctx, &both.from[0]));
    PCOPS_TRY(find_nearest(ctx, &both.from[1]));
  }
  return run_chamfer_mean(ctx, &mean, pairs->dtype);
}
