// Checks and dispatches the operators on points in boxes.
#include "pcops/box_points.h"

#include <math.h>

#include "api/clouds.h"
#include "api/dispatch.h"
#include "common/clouds.h"

PCOPS_DISPATCHER(run_points_in_boxes, pcops_points_in_boxes, pcops_points_in_boxes_args)
PCOPS_DISPATCHER(run_box_query, pcops_box_query, pcops_box_query_args)
PCOPS_DISPATCHER(run_roi_pool, pcops_roi_pool, pcops_roi_pool_args)
PCOPS_DISPATCHER(run_roi_pool_backward, pcops_roi_pool_backward, pcops_roi_pool_args)

static pcops_status open_scenes(pcops_context* ctx, pcops_scenes* s) {
  PCOPS_REQUIRE(ctx, s->batch >= 0 && s->batch <= INT32_MAX, "batch must be from 0 to 2^31 - 1");
  PCOPS_REQUIRE(ctx, countable(s->batch, &s->points) && countable(s->batch, &s->boxes),
                "a batch must hold fewer than 2^31 points and boxes");
  PCOPS_REQUIRE(ctx, clouds_are_packed(&s->points) == clouds_are_packed(&s->boxes),
                "ptr and box_ptr must be given together");
  PCOPS_REQUIRE(ctx, !s->boxes.lengths.data, "boxes take no lengths: pad them with zeros");
  PCOPS_REQUIRE(ctx, isfinite(s->margin), "margin must be finite");
  return pcops_open_clouds(ctx, s->batch, &s->points, &s->boxes);
}

pcops_status pcops_points_in_boxes(pcops_context* ctx, const pcops_points_in_boxes_args* args) {
  pcops_points_in_boxes_args a = *args;
  PCOPS_TRY(open_scenes(ctx, &a.scenes));
  if (clouds_rows(&a.scenes.points, a.scenes.batch) == 0 || (!a.first && !a.mask)) return PCOPS_OK;
  PCOPS_REQUIRE(ctx, !a.first || !a.mask, "only one of first and mask may be given");
  return run_points_in_boxes(ctx, &a, a.scenes.dtype);
}

pcops_status pcops_box_query(pcops_context* ctx, const pcops_box_query_args* args) {
  pcops_box_query_args a = *args;
  PCOPS_REQUIRE(ctx, a.k >= 0 && a.k <= INT32_MAX, "k must be from 0 to 2^31 - 1");
  PCOPS_TRY(open_scenes(ctx, &a.scenes));
  if (clouds_rows(&a.scenes.boxes, a.scenes.batch) == 0 || a.k == 0) return PCOPS_OK;
  return run_box_query(ctx, &a, a.scenes.dtype);
}

static pcops_status open_pool(pcops_context* ctx, pcops_roi_pool_args* a) {
  int64_t cells = 1;
  for (int axis = 0; axis < 3; axis++) {
    PCOPS_REQUIRE(ctx, a->cells[axis] > 0 && a->cells[axis] <= INT32_MAX / cells,
                  "cells must be positive, with a product below 2^31");
    cells *= a->cells[axis];
  }
  PCOPS_REQUIRE(ctx, a->channels >= 0 && a->channels < 1 << 18,
                "feats must have fewer than 2^18 channels");
  PCOPS_REQUIRE(ctx, a->max_points >= 0 && a->max_points < INT32_MAX,
                "max_points must be from 0 to 2^31 - 2");
  return open_scenes(ctx, &a->scenes);
}

pcops_status pcops_roi_pool(pcops_context* ctx, const pcops_roi_pool_args* args) {
  pcops_roi_pool_args a = *args;
  PCOPS_TRY(open_pool(ctx, &a));
  if (clouds_rows(&a.scenes.boxes, a.scenes.batch) == 0) return PCOPS_OK;
  return run_roi_pool(ctx, &a, a.scenes.dtype);
}

pcops_status pcops_roi_pool_backward(pcops_context* ctx, const pcops_roi_pool_args* args) {
  pcops_roi_pool_args a = *args;
  PCOPS_REQUIRE(ctx, a.max_points == 0, "the backward pass takes no max_points");
  PCOPS_TRY(open_pool(ctx, &a));
  if (clouds_rows(&a.scenes.points, a.scenes.batch) == 0 || a.channels == 0) return PCOPS_OK;
  return run_roi_pool_backward(ctx, &a, a.scenes.dtype);
}
