// Checks and dispatches gathering, interpolation and their gradients.
#include "pcops/gather.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_gather, pcops_gather, pcops_gather_args)
PCOPS_DISPATCHER(run_gather_backward, pcops_gather_backward, pcops_gather_args)
PCOPS_DISPATCHER(run_gather_weight_backward, pcops_gather_weight_backward, pcops_gather_args)

static pcops_status validate(pcops_context* ctx, const pcops_gather_args* a) {
  PCOPS_REQUIRE(ctx, (a->batch | a->channels | a->points | a->columns | a->neighbors) >= 0,
                "sizes must not be negative");
  PCOPS_REQUIRE(ctx, a->points <= INT32_MAX, "a cloud must have fewer than 2^31 points");
  PCOPS_REQUIRE(ctx,
                (a->columns | a->neighbors) <= INT32_MAX && a->columns * a->neighbors <= INT32_MAX,
                "idx must have fewer than 2^31 entries for each cloud");
  return PCOPS_OK;
}

static pcops_status validate_weighted(pcops_context* ctx, const pcops_gather_args* a) {
  PCOPS_REQUIRE(ctx, a->weight || a->neighbors <= 1 || a->batch == 0 || a->columns == 0,
                "several neighbors need weights");
  return validate(ctx, a);
}

pcops_status pcops_gather(pcops_context* ctx, const pcops_gather_args* args) {
  PCOPS_TRY(validate_weighted(ctx, args));
  if (args->batch == 0 || args->channels == 0 || args->columns == 0) return PCOPS_OK;
  return run_gather(ctx, args, args->dtype);
}

pcops_status pcops_gather_backward(pcops_context* ctx, const pcops_gather_args* args) {
  PCOPS_TRY(validate_weighted(ctx, args));
  if (args->batch == 0 || args->channels == 0 || args->points == 0) return PCOPS_OK;
  return run_gather_backward(ctx, args, args->dtype);
}

pcops_status pcops_gather_weight_backward(pcops_context* ctx, const pcops_gather_args* args) {
  PCOPS_TRY(validate(ctx, args));
  if (args->batch == 0 || args->columns == 0 || args->neighbors == 0) return PCOPS_OK;
  return run_gather_weight_backward(ctx, args, args->dtype);
}
