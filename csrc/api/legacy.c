#include "pcops/legacy.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(legacy_rank, pcops_legacy_fps_args)
PCOPS_DISPATCHER(legacy_unrank, pcops_legacy_fps_args)
PCOPS_DISPATCHER(legacy_pad, pcops_legacy_pad_args)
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

static pcops_status validate_fps(pcops_context* ctx, const pcops_legacy_fps_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, pcops_min(args->batch, args->m)));
  PCOPS_REQUIRE(ctx, args->threads >= 1 && args->threads <= 1024, "threads must be 1 to 1024");
  return validate_real(ctx, args->dtype);
}

pcops_status pcops_legacy_rank(pcops_context* ctx, const pcops_legacy_fps_args* args) {
  PCOPS_TRY(validate_fps(ctx, args));
  return args->batch == 0 || args->n == 0 ? PCOPS_OK : run_legacy_rank(ctx, args, args->dtype);
}

pcops_status pcops_legacy_unrank(pcops_context* ctx, const pcops_legacy_fps_args* args) {
  PCOPS_TRY(validate_fps(ctx, args));
  return args->batch == 0 || args->m == 0 ? PCOPS_OK : run_legacy_unrank(ctx, args, args->dtype);
}

pcops_status pcops_legacy_pad(pcops_context* ctx, const pcops_legacy_pad_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->k, args->rows));
  return args->rows == 0 || args->k == 0 ? PCOPS_OK : run_legacy_pad(ctx, args, PCOPS_I32);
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
