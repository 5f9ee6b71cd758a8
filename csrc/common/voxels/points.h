// One point of pcops_voxel_cells and pcops_voxel_weights.
#ifndef PCOPS_COMMON_VOXELS_POINTS_H
#define PCOPS_COMMON_VOXELS_POINTS_H

#include <math.h>

#include "common/voxels/set.h"
#include "pcops/voxel_points.h"

PCOPS_INLINE double real_at(pcops_dtype dtype, const void* array, int64_t i) {
  return dtype == PCOPS_F64 ? ((const double*)array)[i] : ((const float*)array)[i];
}

PCOPS_INLINE void set_real(pcops_dtype dtype, void* array, int64_t i, double value) {
  if (dtype == PCOPS_F64) {
    ((double*)array)[i] = value;
  } else {
    ((float*)array)[i] = (float)value;
  }
}

PCOPS_INLINE double grid_position(const pcops_grid_points* grid, int64_t p, int axis) {
  const double x = real_at(grid->dtype, grid->points, p * 3 + axis), size = grid->size[axis];
  return (grid->dtype == PCOPS_F64 ? x / size : (float)x / (float)size) / grid->stride[axis];
}

PCOPS_INLINE voxel cell_of_point(const pcops_voxel_cells_args* a, const voxel_grid* bounds,
                                 int64_t p, pcops_fault_flag fault) {
  const int64_t batch = a->batch.data ? pcops_index_at(a->batch, p) : 0;
  bool valid = batch >= 0 && batch < PCOPS_VOXEL_LIMIT;
  voxel cell = {{(int32_t)batch, 0, 0, 0}};
  for (int axis = 0; axis < 3; axis++) {
    if (!isfinite(real_at(a->grid.dtype, a->grid.points, p * 3 + axis))) return no_voxel();
    const double x = floor(grid_position(&a->grid, p, axis));
    if (bounds->bounded && !(x >= 0 && x < bounds->shape[axis])) return no_voxel();
    valid = valid && x >= -(double)PCOPS_VOXEL_LIMIT && x < (double)PCOPS_VOXEL_LIMIT;
    if (valid) cell.at[axis + 1] = (int32_t)x;
  }
  if (!valid) pcops_report_row(fault, PCOPS_FAULT_COORDINATE, p);
  return valid ? cell : no_voxel();
}

// A point's place among its eight corners.
typedef struct {
  double fraction[3];
  unsigned present;  // bit k for corner k
} corner_blend;

// Corner k's weight before normalising, or its derivative along `axis` unless that is -1.
PCOPS_INLINE double corner_weight(const corner_blend* blend, int k, int axis) {
  double weight = 1;
  for (int i = 0; i < 3; i++) {
    const bool upper = (k >> (2 - i) & 1) != 0;
    if (i == axis) {
      weight = upper ? weight : -weight;
    } else {
      weight *= upper ? blend->fraction[i] : 1 - blend->fraction[i];
    }
  }
  return (blend->present >> k & 1) != 0 ? weight : 0;
}

PCOPS_INLINE void weights_of_point(const pcops_voxel_weights_args* a, int64_t p) {
  const pcops_grid_points* grid = &a->grid;
  const pcops_dtype dtype = a->wide ? PCOPS_F64 : grid->dtype;
  corner_blend blend = {{0, 0, 0}, 0};
  for (int axis = 0; axis < 3; axis++) {
    const double x = grid_position(grid, p, axis);
    blend.fraction[axis] = x - floor(x);
  }
  for (int k = 0; k < 8; k++) blend.present |= (a->corners[k * grid->count + p] >= 0 ? 1U : 0) << k;
  double sum = 1e-8;
  for (int k = 0; k < 8; k++) sum += corner_weight(&blend, k, -1);
  const double scale = 1 / sum;
  if (!a->grad_weights) {
    for (int k = 0; k < 8; k++) {
      set_real(dtype, a->out, k * grid->count + p, corner_weight(&blend, k, -1) * scale);
    }
    return;
  }
  double grads[8], mean = 0;
  for (int k = 0; k < 8; k++) {
    grads[k] = blend.present >> k & 1 ? real_at(dtype, a->grad_weights, k * grid->count + p) : 0;
    mean += grads[k] * corner_weight(&blend, k, -1) * scale;
  }
  for (int axis = 0; axis < 3; axis++) {
    double slope = 0;
    for (int k = 0; k < 8; k++) slope += (grads[k] - mean) * corner_weight(&blend, k, axis);
    set_real(grid->dtype, a->out, p * 3 + axis,
             slope * scale / (grid->size[axis] * grid->stride[axis]));
  }
}

#endif
