// Checks and dispatches the correlation volume.
#include "pcops/xcorrvol.h"

#include "api/dispatch.h"

// The CPU kernels sum in double whatever the type, so they have that one variant.
PCOPS_DISPATCHER(run_xcorrvol, pcops_xcorrvol, pcops_xcorrvol_args)
PCOPS_DISPATCHER(run_xcorrvol_backward, pcops_xcorrvol_backward, pcops_xcorrvol_args)

static pcops_status validate(pcops_context* ctx, const pcops_xcorrvol_args* a) {
  if (a->dtype > PCOPS_BF16) return pcops_fail(ctx, PCOPS_INVALID_TYPE, "images must be floating");
  PCOPS_REQUIRE(ctx, (a->batch | a->channels | a->height | a->width | a->disps) >= 0,
                "sizes must not be negative");
  PCOPS_REQUIRE(ctx, pcops_max(pcops_max(a->height, a->width), a->disps) <= PCOPS_XCORRVOL_MAX_SIDE,
                "height, width and n_disps must be at most 2^22");
  PCOPS_REQUIRE(ctx, a->block >= 1 && a->block <= PCOPS_XCORRVOL_MAX_BLOCK,
                "block_size must be from 1 to 255");
  return PCOPS_OK;
}

pcops_status pcops_xcorrvol(pcops_context* ctx, const pcops_xcorrvol_args* a) {
  PCOPS_TRY(validate(ctx, a));
  if (!a->batch || !a->disps || !a->height || !a->width) return PCOPS_OK;
  return run_xcorrvol(ctx, a, PCOPS_F64);
}

pcops_status pcops_xcorrvol_backward(pcops_context* ctx, const pcops_xcorrvol_args* a) {
  PCOPS_TRY(validate(ctx, a));
  if (!a->batch || !a->channels || !a->height || !a->width) return PCOPS_OK;
  return a->grads[0] || a->grads[1] ? run_xcorrvol_backward(ctx, a, PCOPS_F64) : PCOPS_OK;
}
