#include "pcops/sampling.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(furthest_point_sample, pcops_furthest_point_sample_args)
PCOPS_DISPATCHER(furthest_row_sample, pcops_furthest_row_sample_args)

static pcops_status validate(pcops_context* ctx, int64_t batch, int64_t n, int64_t samples) {
  PCOPS_REQUIRE(ctx, batch >= 0 && batch <= INT32_MAX, "B must be below 2^31");
  PCOPS_REQUIRE(ctx, n >= 0 && n <= PCOPS_SAMPLING_MAX_POINTS, "N must be at most 2^30");
  PCOPS_REQUIRE(ctx, samples >= 0 && samples <= INT32_MAX, "num_samples must be below 2^31");
  return PCOPS_OK;
}

pcops_status pcops_furthest_point_sample(pcops_context* ctx,
                                         const pcops_furthest_point_sample_args* args) {
  PCOPS_TRY(validate(ctx, args->batch, args->n, args->samples));
  PCOPS_REQUIRE(ctx, args->dims >= 1 && args->dims <= INT32_MAX,
                "points must have at least one coordinate, and fewer than 2^31");
  if (args->batch == 0 || args->samples == 0) return PCOPS_OK;
  PCOPS_REQUIRE(ctx, !args->starts.data || (uint64_t)args->start_count <= (uint64_t)args->samples,
                "start must not hold more indices than num_samples, which counts them");
  return run_furthest_point_sample(ctx, args, args->dtype);
}

pcops_status pcops_furthest_row_sample(pcops_context* ctx,
                                       const pcops_furthest_row_sample_args* args) {
  PCOPS_TRY(validate(ctx, args->batch, args->n, args->samples));
  if (args->batch == 0 || args->samples == 0) return PCOPS_OK;
  return run_furthest_row_sample(ctx, args, args->dtype);
}
