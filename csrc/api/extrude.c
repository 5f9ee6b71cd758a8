// Checks and dispatches extrusion.
#include "pcops/extrude.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_extrude, pcops_extrude, pcops_extrude_args)
PCOPS_DISPATCHER(run_extrude_backward, pcops_extrude_backward, pcops_extrude_args)

static pcops_status validate(pcops_context* ctx, const pcops_extrude_args* args) {
  PCOPS_REQUIRE(ctx, args->pixels >= 0, "pixels must not be negative");
  PCOPS_REQUIRE(ctx, args->depth >= 0 && args->depth <= INT32_MAX, "max_height must be below 2^31");
  return PCOPS_OK;
}

pcops_status pcops_extrude(pcops_context* ctx, const pcops_extrude_args* args) {
  PCOPS_TRY(validate(ctx, args));
  return args->pixels == 0 || args->depth == 0 ? PCOPS_OK : run_extrude(ctx, args, args->dtype);
}

pcops_status pcops_extrude_backward(pcops_context* ctx, const pcops_extrude_args* args) {
  PCOPS_TRY(validate(ctx, args));
  return args->pixels == 0 ? PCOPS_OK : run_extrude_backward(ctx, args, args->dtype);
}
