// Checks and dispatches the projective neighbour search.
#include "pcops/proj_nn.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_proj_nn, pcops_proj_nn, pcops_proj_nn_args)

pcops_status pcops_proj_nn(pcops_context* ctx, const pcops_proj_nn_args* a) {
  if (a->dtype > PCOPS_F64) {
    return pcops_fail(ctx, PCOPS_INVALID_TYPE, "points must be float32 or float64");
  }
  PCOPS_REQUIRE(ctx, (a->batch | a->height | a->width) >= 0, "sizes must not be negative");
  PCOPS_REQUIRE(ctx, pcops_max(a->height, a->width) <= 1 << 28,
                "height and width must be at most 2^28");
  PCOPS_REQUIRE(ctx, a->patch >= 1 && a->patch <= 1 << 28, "patch_size must be from 1 to 2^28");
  return a->batch && a->height && a->width ? run_proj_nn(ctx, a, a->dtype) : PCOPS_OK;
}
