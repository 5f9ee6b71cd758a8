// The overlap of rotated boxes, and non-maximum suppression.
//
// A box is (x, y, z, dx, dy, dz, yaw) or (x, y, dx, dy, yaw): its centre, its full sizes, and
// radians from +x towards +y. It is void if a value is not finite, a size is not positive, or the
// yaw is beyond 2^31. A void box overlaps nothing and holds no point.
#ifndef PCOPS_BOX_OVERLAP_H
#define PCOPS_BOX_OVERLAP_H

#include "pcops/core.h"

typedef struct {
  pcops_dtype dtype;  // PCOPS_F32 or PCOPS_F64
  int columns;        // 7 or 5
  bool bev;           // the bird's-eye view: z and dz are not read
} pcops_box_format;

// Overlaps are computed in float64 and rounded once, to the same bits on every device.
//
//   pcops_box_iou:           writes `out`
//   pcops_box_iou_backward:  reads `grad_out`, and writes `grad_a` and `grad_b` unless NULL. Where
//                            two faces coincide it takes the mean of the one-sided derivatives
typedef struct {
  int64_t n, m;  // each below 2^31
  pcops_box_format format;
  bool aligned;    // pair row i with row i alone; n and m are then equal
  bool normalize;  // divide the shared area or volume by the union's
  const void* a;   // (n, columns)
  const void* b;   // (m, columns)
  void* out;       // (n, m), or (n) if aligned
  const void* grad_out;
  void *grad_a, *grad_b;
} pcops_box_iou_args;

PCOPS_API pcops_status pcops_box_iou(pcops_context* ctx, const pcops_box_iou_args* args);
PCOPS_API pcops_status pcops_box_iou_backward(pcops_context* ctx, const pcops_box_iou_args* args);

// Takes the boxes in `order`, and keeps each unless its IoU with a kept one of its group is above
// `threshold`, both rounded to the boxes' type. Stops at `max_keep` boxes.
typedef struct {
  int64_t n, max_keep;  // each below 2^31
  pcops_box_format format;
  double threshold;      // not negative
  const void* boxes;     // (n, columns)
  const int64_t* order;  // (n) rows, best first, of which -1 is skipped; NULL for 0, 1, 2, ...
  pcops_indices groups;  // (n), optional
  int64_t* keep;         // (max_keep): the kept rows, then -1
  int64_t* count;        // (1)
} pcops_box_nms_args;

PCOPS_API pcops_status pcops_box_nms(pcops_context* ctx, const pcops_box_nms_args* args);

#endif
