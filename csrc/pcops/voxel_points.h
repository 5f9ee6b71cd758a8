// Where points lie in a voxel grid.
#ifndef PCOPS_VOXEL_POINTS_H
#define PCOPS_VOXEL_POINTS_H

#include "pcops/core.h"

// A point's position is point / size, rounded to the points' type, and then divided by `stride`.
typedef struct {
  int64_t count;
  pcops_dtype dtype;          // PCOPS_F32 or PCOPS_F64
  double size[3], stride[3];  // positive and finite
  const void* points;         // (count, 3)
} pcops_grid_points;

// cells[p] = (batch[p], the floor of p's position), or all -1 for a point that is not finite. A
// cell that is not a valid voxel (see voxels.h) is a fault.
typedef struct {
  pcops_grid_points grid;
  pcops_indices batch;   // (count), or left out for 0
  int32_t* cells;        // (count, 4)
  const int32_t* shape;  // (3) on the host, or NULL: a point outside [0, shape) gets all -1 too
} pcops_voxel_cells_args;

PCOPS_API pcops_status pcops_voxel_cells(pcops_context* ctx, const pcops_voxel_cells_args* args);

// The trilinear weights of the corners cell + (0 or 1 on each axis), z fastest: 0 where `corners`
// is negative, and divided by their sum + 1e-8. Given `grad_weights`, the points' gradient instead.
typedef struct {
  pcops_grid_points grid;
  bool wide;                 // weights are float64, whatever the points' type
  const int32_t* corners;    // (8, count)
  const void* grad_weights;  // (8, count), or NULL
  void* out;                 // (8, count) weights, or the (count, 3) gradient of the points
} pcops_voxel_weights_args;

PCOPS_API pcops_status pcops_voxel_weights(pcops_context* ctx,
                                           const pcops_voxel_weights_args* args);

#endif
