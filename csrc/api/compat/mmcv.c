// Checks and dispatches sampling from a matrix.
#include "pcops/compat/mmcv.h"

#include "api/sampling.h"

PCOPS_DISPATCHER(run_mmcv_sample_with_dist, pcops_mmcv_sample_with_dist,
                 pcops_mmcv_sample_with_dist_args)

pcops_status pcops_mmcv_sample_with_dist(pcops_context* ctx,
                                         const pcops_mmcv_sample_with_dist_args* args) {
  PCOPS_TRY(validate_sampling(ctx, args->batch, args->n, args->samples));
  if (args->batch == 0 || args->samples == 0) return PCOPS_OK;
  return run_mmcv_sample_with_dist(ctx, args, args->dtype);
}
