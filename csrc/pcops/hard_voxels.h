// Hard voxelization: the first points of the first voxels of a bounded grid.
#ifndef PCOPS_HARD_VOXELS_H
#define PCOPS_HARD_VOXELS_H

#include "pcops/core.h"

enum { PCOPS_GRID_AXES = 4 };

// On each axis a point's cell is floor((p - low) / size), computed in the points' type. A point
// that is not finite, or whose cell is outside [0, cells), is dropped. Voxels are numbered in the
// order of their first point, and those from `max_voxels` on are dropped too.
//
// Only the first `*total` rows of `coords`, `members` and `counts` mean anything.
typedef struct {
  int64_t points, columns;         // fewer than 2^30 points, whose first `axes` columns place them
  int64_t max_voxels, max_points;  // max_points is at least 1
  int axes;                        // 1 to PCOPS_GRID_AXES
  double low[PCOPS_GRID_AXES], size[PCOPS_GRID_AXES];
  int32_t cells[PCOPS_GRID_AXES];  // positive, with a product below 2^63
  pcops_dtype dtype;               // PCOPS_F32 or PCOPS_F64
  const void* data;                // (points, columns)
  int32_t* coords;                 // (max_voxels, axes)
  int32_t* members;                // (max_voxels, max_points): the first points in order, then -1
  int32_t* counts;                 // (max_voxels): how many members there are
  int64_t* inverse;                // (points): each point's voxel, member or not, or -1
  int32_t* total;                  // (1): the number of voxels
} pcops_hard_voxels_args;

PCOPS_API pcops_status pcops_hard_voxels(pcops_context* ctx, const pcops_hard_voxels_args* args);

#endif
