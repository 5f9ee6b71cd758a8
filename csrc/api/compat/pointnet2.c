#include "common/compat/pointnet2.h"

#include "api/dispatch.h"
#include "pcops/sampling.h"

PCOPS_DISPATCHER(legacy_rank, legacy_sampling)
PCOPS_DISPATCHER(legacy_unrank, legacy_sampling)
PCOPS_DISPATCHER(legacy_pad, legacy_balls)
PCOPS_DISPATCHER(legacy_finish, legacy_neighbors)
PCOPS_DISPATCHER(legacy_match, legacy_matches)
PCOPS_DISPATCHER(legacy_weigh, pcops_legacy_weigh_args)
PCOPS_DISPATCHER(legacy_regrid, pcops_legacy_regrid_args)
PCOPS_DISPATCHER(legacy_hash, pcops_legacy_hash_args)
PCOPS_DISPATCHER(legacy_find, pcops_legacy_find_args)
PCOPS_DISPATCHER(legacy_count, pcops_legacy_bins_args)
PCOPS_DISPATCHER(legacy_share, pcops_legacy_bins_args)
PCOPS_DISPATCHER(legacy_pairs, pcops_legacy_pairs_args)

static pcops_status validate_sizes(pcops_context* ctx, int64_t points, int64_t other) {
  PCOPS_REQUIRE(ctx, points >= 0 && other >= 0, "sizes must not be negative");
  PCOPS_REQUIRE(ctx, points <= INT32_MAX, "there must be fewer than 2^31 points");
  return PCOPS_OK;
}

static pcops_status validate_real(pcops_context* ctx, pcops_dtype dtype) {
  if (dtype == PCOPS_F32 || dtype == PCOPS_F64) return PCOPS_OK;
  return pcops_fail(ctx, PCOPS_INVALID_TYPE, "the dtype must be float32 or float64");
}

// The product of three sizes, or one that no allocation can meet.
static int64_t elements(int64_t a, int64_t b, int64_t c) {
  const int64_t most = (int64_t)1 << 56;
  return (double)a * (double)b * (double)c < (double)most ? a * (b * c) : most;
}

pcops_status pcops_legacy_sample(pcops_context* ctx, const pcops_legacy_sample_args* args) {
  const int64_t batch = args->batch, n = args->n, m = args->m;
  PCOPS_TRY(validate_sizes(ctx, n, batch));
  PCOPS_TRY(validate_sizes(ctx, m, batch));
  PCOPS_TRY(validate_real(ctx, args->dtype));
  PCOPS_REQUIRE(ctx, args->threads >= 1 && args->threads <= LEGACY_MOST_THREADS,
                "threads must be from 1 to 1024");
  if (batch == 0 || m == 0) return PCOPS_OK;
  // One allocation for all three arrays: at small sizes, each would cost as much as a launch.
  const int64_t cloud_bytes = elements(batch, n, 3) * pcops_dtype_size(args->dtype);
  const int64_t cloud_words = pcops_ceil_div(cloud_bytes, 8), picks = elements(batch, m, 1);
  int64_t* words = NULL;
  PCOPS_SCRATCH(ctx, words, cloud_words + picks + pcops_ceil_div(n, 2));
  const legacy_sampling work = {*args, (int32_t*)(words + cloud_words + picks), words,
                                words + cloud_words};
  const pcops_furthest_point_sample_args native = {.batch = batch,
                                                   .n = n,
                                                   .dims = 3,
                                                   .samples = m,
                                                   .dtype = args->dtype,
                                                   .points = work.ranked,
                                                   .out = work.picks};
  if (n > 0) PCOPS_TRY(run_legacy_rank(ctx, &work, args->dtype));
  PCOPS_TRY(pcops_furthest_point_sample(ctx, &native));
  return run_legacy_unrank(ctx, &work, args->dtype);
}

static pcops_status count_slots(pcops_context* ctx, const pcops_cloud_pairs* pairs, int64_t k,
                                int64_t* slots) {
  PCOPS_TRY(validate_sizes(ctx, pairs->query.size, pairs->batch));
  PCOPS_TRY(validate_sizes(ctx, k, 0));
  *slots = elements(pairs->batch, pairs->query.size, k);
  return validate_real(ctx, pairs->dtype);
}

pcops_status pcops_legacy_ball_query(pcops_context* ctx, const pcops_legacy_ball_query_args* args) {
  int64_t slots = 0;
  PCOPS_TRY(count_slots(ctx, &args->pairs, args->k, &slots));
  legacy_balls work = {*args, NULL};
  PCOPS_SCRATCH(ctx, work.idx, slots);
  const pcops_ball_query_args native = {
      args->pairs, args->k, args->min_radius, args->radius, args->keep_coincident, work.idx};
  PCOPS_TRY(pcops_ball_query(ctx, &native));
  return slots == 0 ? PCOPS_OK : run_legacy_pad(ctx, &work, PCOPS_I32);
}

pcops_status pcops_legacy_knn(pcops_context* ctx, const pcops_legacy_knn_args* args) {
  int64_t slots = 0;
  PCOPS_TRY(count_slots(ctx, &args->pairs, args->k, &slots));
  PCOPS_REQUIRE(ctx, args->idx_dtype == PCOPS_I32 || args->idx_dtype == PCOPS_I64,
                "idx must be int32 or int64");
  legacy_neighbors work = {*args, args->dist, args->idx};
  if (args->transposed) {
    PCOPS_SCRATCH(ctx, work.idx, 2 * slots);
    work.dist2 = work.idx + slots;
  } else if (args->idx_dtype != PCOPS_I64) {
    PCOPS_SCRATCH(ctx, work.idx, slots);
  }
  const pcops_knn_args native = {args->pairs, args->k, work.dist2, work.idx};
  PCOPS_TRY(pcops_knn(ctx, &native));
  return slots == 0 ? PCOPS_OK : run_legacy_finish(ctx, &work, args->pairs.dtype);
}

pcops_status pcops_legacy_chamfer(pcops_context* ctx, const pcops_legacy_chamfer_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  const pcops_cloud_pairs swapped = {pairs->batch, 3, pairs->dtype, pairs->points, pairs->query};
  int64_t first = 0, second = 0;
  PCOPS_TRY(count_slots(ctx, pairs, 1, &first));
  PCOPS_TRY(count_slots(ctx, &swapped, 1, &second));
  PCOPS_REQUIRE(ctx, pairs->dim == 3, "points must have 3 coordinates");
  if (first + second == 0) return PCOPS_OK;
  // pcops_chamfer shares the work of both searches. Its means go unread.
  int64_t* found = NULL;
  PCOPS_SCRATCH(ctx, found, first + second + elements(pairs->batch, 3, 1));
  int64_t* unread = found + first + second;
  const pcops_chamfer_args native = {*pairs, unread, {found, found + first}, unread + pairs->batch};
  PCOPS_TRY(pcops_chamfer(ctx, &native));
  const legacy_matches work = {{{*pairs, found, args->dist2[0], args->idx[0]},
                                {swapped, found + first, args->dist2[1], args->idx[1]}}};
  return run_legacy_match(ctx, &work, pairs->dtype);
}

pcops_status pcops_legacy_weigh(pcops_context* ctx, const pcops_legacy_weigh_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->columns));
  PCOPS_TRY(validate_real(ctx, args->dtype));
  PCOPS_REQUIRE(ctx, args->columns >= 3, "coords must have at least three columns");
  PCOPS_REQUIRE(ctx, args->scale > 0 && isfinite(args->scale), "scale must be positive and finite");
  return args->n == 0 ? PCOPS_OK : run_legacy_weigh(ctx, args, args->dtype);
}

pcops_status pcops_legacy_regrid(pcops_context* ctx, const pcops_legacy_regrid_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->m));
  for (int axis = 0; axis < 3; axis++) {
    PCOPS_REQUIRE(ctx, args->size[axis] > 0 && args->stride[axis] > 0,
                  "size and stride must be positive");
  }
  PCOPS_REQUIRE(ctx,
                elements(args->size[0], args->size[1], args->size[2]) <= PCOPS_MAX_WINDOW_VOLUME,
                "the kernel must have at most 2^15 offsets");
  return args->m == 0 ? PCOPS_OK : run_legacy_regrid(ctx, args, PCOPS_I32);
}

pcops_status pcops_legacy_hash(pcops_context* ctx, const pcops_legacy_hash_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->k));
  return args->n == 0 || args->k == 0 ? PCOPS_OK : run_legacy_hash(ctx, args, PCOPS_I64);
}

pcops_status pcops_legacy_find(pcops_context* ctx, const pcops_legacy_find_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->m));
  return args->m == 0 ? PCOPS_OK : run_legacy_find(ctx, args, PCOPS_I64);
}

pcops_status pcops_legacy_count(pcops_context* ctx, const pcops_legacy_bins_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->bins));
  return run_legacy_count(ctx, args, PCOPS_I32);
}

pcops_status pcops_legacy_share(pcops_context* ctx, const pcops_legacy_bins_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->bins));
  PCOPS_TRY(validate_real(ctx, args->dtype));
  return args->n == 0 ? PCOPS_OK : run_legacy_share(ctx, args, args->dtype);
}

pcops_status pcops_legacy_pairs(pcops_context* ctx, const pcops_legacy_pairs_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, pcops_min(args->k, args->pairs)));
  return args->pairs == 0 ? PCOPS_OK : run_legacy_pairs(ctx, args, PCOPS_I32);
}
