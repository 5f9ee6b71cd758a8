// Points in rotated boxes: each point's box, each box's points, and pooling over a box's cells.
#ifndef PCOPS_BOX_POINTS_H
#define PCOPS_BOX_POINTS_H

#include "pcops/clouds.h"

// A cloud of points and a cloud of boxes for each scene, both padded or both packed. Boxes have the
// seven columns of pcops/box_overlap.h. A point at (u, v, w) in a box's frame is inside if
// |u| < dx / 2 + margin, |v| < dy / 2 + margin and |w| <= dz / 2, the same on every device.
typedef struct {
  int64_t batch;
  pcops_dtype dtype;    // PCOPS_F32 or PCOPS_F64, of every floating array
  pcops_clouds points;  // of dimension 3, and fewer than 2^31 in all
  pcops_clouds boxes;   // likewise, of dimension 7 and without lengths
  double margin;        // finite
} pcops_scenes;

// One of the outputs is given, and the other is NULL.
typedef struct {
  pcops_scenes scenes;
  int64_t* first;  // (batch, points.size): the lowest box that holds the point, or -1
  bool* mask;      // (batch, points.size, boxes.size); if packed, (points.rows, boxes.rows)
} pcops_points_in_boxes_args;

PCOPS_API pcops_status pcops_points_in_boxes(pcops_context* ctx,
                                             const pcops_points_in_boxes_args* args);

typedef struct {
  pcops_scenes scenes;
  int64_t k;     // below 2^31
  bool repeat;   // pad by going through a box's points again, unless it has none
  int64_t* out;  // (batch, boxes.size, k): each box's first points, then -1
} pcops_box_query_args;

PCOPS_API pcops_status pcops_box_query(pcops_context* ctx, const pcops_box_query_args* args);

// Cuts each box into cells[0] x cells[1] x cells[2] cells along its own axes, and takes the mean or
// the maximum of each cell's features. An empty cell is 0. Among equal maxima the lowest point
// wins, and NaN beats any number. Results repeat bit for bit.
//
//   pcops_roi_pool:           reads `feats`, and writes `pooled`, `lists` and `winners`
//   pcops_roi_pool_backward:  reads those three, `pooled` being its gradient, and writes the
//                             gradient of `feats`. max_points must be 0
typedef struct {
  pcops_scenes scenes;
  int64_t cells[3], channels;  // fewer than 2^31 cells in a box
  int64_t max_points;          // a cell takes only its first so many points, or all if it is 0
  bool mean;
  void* feats;       // (batch, points.size, channels)
  void* pooled;      // (batch, boxes.size, cells, channels)
  int32_t* lists;    // (batch, boxes.size, cells, 1 + max_points): a count, and that many points
  int32_t* winners;  // shaped as `pooled`: the point of each maximum, or -1. Unused for the mean
} pcops_roi_pool_args;

PCOPS_API pcops_status pcops_roi_pool(pcops_context* ctx, const pcops_roi_pool_args* args);
PCOPS_API pcops_status pcops_roi_pool_backward(pcops_context* ctx, const pcops_roi_pool_args* args);

#endif
