// Checks and dispatches the photometric losses.
#include "pcops/photometric.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_photometric, pcops_photometric, pcops_photometric_args)
PCOPS_DISPATCHER(run_photometric_backward, pcops_photometric_backward, pcops_photometric_args)

static pcops_status validate(pcops_context* ctx, const pcops_photometric_args* a) {
  if (a->dtype > PCOPS_BF16) return pcops_fail(ctx, PCOPS_INVALID_TYPE, "images must be floating");
  PCOPS_REQUIRE(ctx, (a->batch | a->channels | a->height | a->width) >= 0,
                "sizes must not be negative");
  PCOPS_REQUIRE(ctx, pcops_max(a->height, a->width) <= 1 << 30,
                "height and width must be at most 2^30");
  PCOPS_REQUIRE(ctx, a->block >= 1 && a->block <= 1 << 30, "block_size must be from 1 to 2^30");
  PCOPS_REQUIRE(ctx, a->kind <= PCOPS_PHOTOMETRIC_CENSUS_SAD, "kind must be from 0 to 3");
  PCOPS_REQUIRE(ctx, a->eps >= 1e-20 && a->eps <= 1e20, "eps must be from 1e-20 to 1e20");
  return PCOPS_OK;
}

pcops_status pcops_photometric(pcops_context* ctx, const pcops_photometric_args* a) {
  PCOPS_TRY(validate(ctx, a));
  return a->batch && a->height && a->width ? run_photometric(ctx, a, a->dtype) : PCOPS_OK;
}

pcops_status pcops_photometric_backward(pcops_context* ctx, const pcops_photometric_args* a) {
  PCOPS_TRY(validate(ctx, a));
  if (!a->batch || !a->channels || !a->height || !a->width) return PCOPS_OK;
  return a->grads[0] || a->grads[1] ? run_photometric_backward(ctx, a, a->dtype) : PCOPS_OK;
}
