// The squared distance that decides every index. Its order of operations is part of the API.
#ifndef PCOPS_COMMON_DISTANCE_H
#define PCOPS_COMMON_DISTANCE_H

#include <math.h>

#include "common/base.h"

// Rounding is monotonic, so a bound computed this way from per-axis gaps that do not exceed |dx|,
// |dy| and |dz| never exceeds the distance: pruning by it is exact.
PCOPS_INLINE float pcops_dist2_f32(float dx, float dy, float dz) {
  return fmaf(dz, dz, fmaf(dx, dx, dy * dy));
}

PCOPS_INLINE double pcops_dist2_f64(double dx, double dy, double dz) {
  return fma(dz, dz, fma(dx, dx, dy * dy));
}

// The x, y and z of a row with one to three coordinates. A shorter row is placed so that the sum
// above adds its axes in order, and so rounds as the one FMA per axis of any other dimension does:
// (a) becomes (0, a, 0), and (a, b) becomes (b, a, 0).
#define PCOPS_XYZ(row, dim) \
  (dim) > 1 ? (row)[(dim) == 2] : 0, (row)[(dim) == 3], (dim) == 3 ? (row)[2] : 0

#endif
