// Box overlap, suppression, and points in boxes.
#include <math.h>

#include "harness.h"
#include "pcops/box_overlap.h"
#include "pcops/box_points.h"

enum { BOXES = 301, POINTS = 2053, K = 9, CELLS = 2 * 3 * 2, CHANNELS = 5 };

static float* random_boxes(void) {
  float* boxes = random_floats(BOXES * 7);
  for (int i = 0; i < BOXES * 7; i++) {
    if (i % 7 >= 3 && i % 7 < 6) boxes[i] = 0.4F + 0.2F * boxes[i];
  }
  return boxes;
}

static void check_overlaps(pcops_context* ctx, const float* boxes) {
  const pcops_box_format format = {PCOPS_F32, 7, false};
  float* ious = ARRAY(float, BOXES* BOXES);
  pcops_box_iou_args iou = {.n = BOXES,
                            .m = BOXES,
                            .format = format,
                            .normalize = true,
                            .a = boxes,
                            .b = boxes,
                            .out = ious,
                            .grad_out = ious,
                            .grad_a = ARRAY(float, BOXES * 7),
                            .grad_b = ARRAY(float, BOXES * 7)};
  CHECK(pcops_box_iou(ctx, &iou) == PCOPS_OK && pcops_box_iou_backward(ctx, &iou) == PCOPS_OK);
  for (int i = 0; i < BOXES * BOXES; i++) {
    CHECK(i / BOXES == i % BOXES ? ious[i] == 1 : ious[i] >= 0 && ious[i] < 1);
  }
  const float *by_a = iou.grad_a, *by_b = iou.grad_b;
  for (int i = 0; i < BOXES * 7; i++) CHECK(fabsf(by_a[i] - by_b[i]) < 1e-4F);

  const pcops_box_nms_args nms = {.n = BOXES,
                                  .max_keep = BOXES,
                                  .format = format,
                                  .threshold = 0.125,
                                  .boxes = boxes,
                                  .keep = ARRAY(int64_t, BOXES),
                                  .count = ARRAY(int64_t, 1)};
  CHECK(pcops_box_nms(ctx, &nms) == PCOPS_OK);
  int64_t kept = 0;
  for (int box = 0; box < BOXES; box++) {
    bool beaten = false;
    for (int64_t i = 0; i < kept; i++) beaten |= ious[nms.keep[i] * BOXES + box] > 0.125F;
    if (!beaten) CHECK(nms.keep[kept++] == box);
  }
  CHECK(kept == *nms.count && kept < BOXES && nms.keep[kept] == -1);

  iou.format.columns = 6;
  CHECK(pcops_box_iou(ctx, &iou) == PCOPS_INVALID_ARGUMENT && ctx->error);
}

static void check_points(pcops_context* ctx, const float* boxes) {
  const pcops_scenes scenes = {.batch = 1,
                               .dtype = PCOPS_F32,
                               .points = {.size = POINTS, .data = random_floats(POINTS * 3)},
                               .boxes = {.size = BOXES, .data = boxes}};
  bool* mask = ARRAY(bool, POINTS* BOXES);
  CHECK(pcops_points_in_boxes(ctx, &(pcops_points_in_boxes_args){scenes, NULL, mask}) == PCOPS_OK);
  const pcops_box_query_args query = {scenes, K, false, ARRAY(int64_t, BOXES* K)};
  CHECK(pcops_box_query(ctx, &query) == PCOPS_OK);
  const pcops_roi_pool_args pool = {.scenes = scenes,
                                    .cells = {2, 3, 2},
                                    .channels = CHANNELS,
                                    .feats = random_floats(POINTS * CHANNELS),
                                    .pooled = ARRAY(float, BOXES * CELLS * CHANNELS),
                                    .lists = ARRAY(int32_t, BOXES* CELLS),
                                    .winners = ARRAY(int32_t, BOXES * CELLS * CHANNELS)};
  CHECK(pcops_roi_pool(ctx, &pool) == PCOPS_OK && pcops_roi_pool_backward(ctx, &pool) == PCOPS_OK);
  for (int box = 0; box < BOXES; box++) {
    int inside = 0, pooled = 0;
    for (int point = 0; point < POINTS; point++) {
      if (!mask[point * BOXES + box]) continue;
      CHECK(inside >= K || query.out[box * K + inside] == point);
      inside++;
    }
    for (int cell = 0; cell < CELLS; cell++) pooled += pool.lists[box * CELLS + cell];
    CHECK(pooled == inside && (inside >= K || query.out[box * K + inside] == -1));
  }
}

void test_boxes(pcops_context* ctx) {
  const float* boxes = random_boxes();
  check_overlaps(ctx, boxes);
  check_points(ctx, boxes);
}
