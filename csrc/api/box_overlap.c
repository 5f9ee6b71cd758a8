// Checks and dispatches box overlap and suppression, which compute in float64 for either type.
#include "pcops/box_overlap.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_iou, pcops_box_iou, pcops_box_iou_args)
PCOPS_DISPATCHER(run_iou_backward, pcops_box_iou_backward, pcops_box_iou_args)
PCOPS_DISPATCHER(run_nms, pcops_box_nms, pcops_box_nms_args)

static pcops_status validate(pcops_context* ctx, pcops_box_format format, int64_t n, int64_t m) {
  if (format.dtype != PCOPS_F32 && format.dtype != PCOPS_F64) {
    return pcops_fail(ctx, PCOPS_INVALID_TYPE, "boxes must be float32 or float64");
  }
  PCOPS_REQUIRE(ctx, format.columns == 5 || format.columns == 7, "boxes must have 5 or 7 columns");
  PCOPS_REQUIRE(ctx, n >= 0 && n <= INT32_MAX && m >= 0 && m <= INT32_MAX,
                "the numbers of boxes must be from 0 to 2^31 - 1");
  return PCOPS_OK;
}

static pcops_status validate_pairs(pcops_context* ctx, const pcops_box_iou_args* args) {
  PCOPS_REQUIRE(ctx, !args->aligned || args->n == args->m, "aligned boxes must be equally many");
  return validate(ctx, args->format, args->n, args->m);
}

pcops_status pcops_box_iou(pcops_context* ctx, const pcops_box_iou_args* args) {
  PCOPS_TRY(validate_pairs(ctx, args));
  return args->n == 0 || args->m == 0 ? PCOPS_OK : run_iou(ctx, args, PCOPS_F64);
}

pcops_status pcops_box_iou_backward(pcops_context* ctx, const pcops_box_iou_args* args) {
  PCOPS_TRY(validate_pairs(ctx, args));
  return run_iou_backward(ctx, args, PCOPS_F64);
}

pcops_status pcops_box_nms(pcops_context* ctx, const pcops_box_nms_args* args) {
  PCOPS_TRY(validate(ctx, args->format, args->n, args->max_keep));
  PCOPS_REQUIRE(ctx, args->threshold >= 0, "threshold must not be negative or NaN");
  return run_nms(ctx, args, PCOPS_F64);
}
