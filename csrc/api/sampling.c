// Checks and dispatches furthest point sampling.
#include "api/sampling.h"

PCOPS_DISPATCHER(run_furthest_point_sample, pcops_furthest_point_sample,
                 pcops_furthest_point_sample_args)

pcops_status pcops_furthest_point_sample(pcops_context* ctx,
                                         const pcops_furthest_point_sample_args* args) {
  PCOPS_TRY(validate_sampling(ctx, args->batch, args->n, args->samples));
  PCOPS_REQUIRE(ctx, args->dims >= 1 && args->dims <= INT32_MAX,
                "points must have at least one coordinate, and fewer than 2^31");
  if (args->batch == 0 || args->samples == 0) return PCOPS_OK;
  PCOPS_REQUIRE(ctx, !args->starts.data || (uint64_t)args->start_count <= (uint64_t)args->samples,
                "start must not hold more indices than num_samples, which counts them");
  return run_furthest_point_sample(ctx, args, args->dtype);
}
