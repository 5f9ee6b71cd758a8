// Checks and dispatches the cylinder query.
#include "pcops/compat/graspnet.h"

#include "api/compat/sizes.h"

PCOPS_DISPATCHER(run_cylinders, pcops_graspnet_cylinders, pcops_graspnet_cylinders_args)

pcops_status pcops_graspnet_cylinders(pcops_context* ctx,
                                      const pcops_graspnet_cylinders_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->batch));
  PCOPS_TRY(validate_sizes(ctx, args->k, args->m));
  PCOPS_REQUIRE(ctx, args->radius >= 0, "radius must be a number that is not negative");
  PCOPS_REQUIRE(ctx, args->low <= args->high, "hmin must be a number up to hmax");
  return elements(args->batch, args->m, args->k) == 0 ? PCOPS_OK
                                                      : run_cylinders(ctx, args, PCOPS_F32);
}
