// Checks and dispatches furthest point sampling.
#include "api/sampling.h"

#include "common/sampling/starts.h"

PCOPS_DISPATCHER(run_furthest_point_sample, pcops_furthest_point_sample, sampling_args)

pcops_status pcops_open_sampling(pcops_context* ctx, sampling_args* args) {
  PCOPS_REQUIRE(ctx, args->ptr.data || !args->sample_ptr.data, "sample_ptr needs ptr");
  PCOPS_REQUIRE(ctx, args->batch > 0 || !args->sample_ptr.data || args->samples == 0,
                "sample_ptr must start at 0 and end at num_samples, but has one entry");
  PCOPS_REQUIRE(ctx, args->dims >= 1 && args->dims <= INT32_MAX,
                "points must have at least one coordinate, and fewer than 2^31");
  if (args->ptr.data) args->n = pcops_min(args->n, args->rows);
  PCOPS_TRY(validate_sampling(ctx, args->batch, args->n, args->samples));
  pcops_clouds clouds = sampling_clouds(args), outputs = sampling_outputs(args);
  PCOPS_TRY(pcops_open_clouds(ctx, args->batch, &clouds, &outputs));
  args->n = clouds.size;
  args->ptr = clouds.ptr;
  args->sample_ptr = outputs.ptr;
  return PCOPS_OK;
}

pcops_status pcops_sample_opened(pcops_context* ctx, const sampling_args* args) {
  if (args->batch == 0 || args->samples == 0) return PCOPS_OK;
  PCOPS_REQUIRE(ctx, !args->starts.data || (uint64_t)args->start_count <= (uint64_t)args->samples,
                "start must not hold more indices than num_samples, which counts them");
  return run_furthest_point_sample(ctx, args, args->dtype);
}

pcops_status pcops_furthest_point_sample(pcops_context* ctx,
                                         const pcops_furthest_point_sample_args* args) {
  sampling_args opened = *args;
  PCOPS_TRY(pcops_open_sampling(ctx, &opened));
  return pcops_sample_opened(ctx, &opened);
}
