// Checks and dispatches the cross-check of two index maps.
#include "pcops/crosscheck.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_crosscheck, pcops_crosscheck, pcops_crosscheck_args)

pcops_status pcops_crosscheck(pcops_context* ctx, const pcops_crosscheck_args* args) {
  PCOPS_REQUIRE(ctx, args->batch >= 0 && args->n >= 0 && args->m >= 0,
                "sizes must not be negative");
  return args->batch == 0 || args->n == 0 ? PCOPS_OK : run_crosscheck(ctx, args, PCOPS_BOOL);
}
