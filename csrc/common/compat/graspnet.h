// Whether a point lies in a query's cylinder, rounded alike on both devices.
#ifndef PCOPS_COMMON_COMPAT_GRASPNET_H
#define PCOPS_COMMON_COMPAT_GRASPNET_H

#include <math.h>

#include "common/base.h"
#include "pcops/compat/graspnet.h"

typedef struct {
  float centre[3], axes[9], radius2, low, high;
  const float* points;
} cylinder;

PCOPS_INLINE cylinder cylinder_of(const pcops_graspnet_cylinders_args* a, int64_t row) {
  cylinder c = {{0},    {0},     a->radius * a->radius,
                a->low, a->high, a->points + row / a->m * a->n * 3};
  for (int i = 0; i < 3; i++) c.centre[i] = a->queries[row * 3 + i];
  for (int i = 0; i < 9; i++) c.axes[i] = a->rotations[row * 9 + i];
  return c;
}

PCOPS_INLINE bool cylinder_holds(const cylinder* c, int64_t i) {
  const float* p = c->points + i * 3;
  const float x = p[0] - c->centre[0], y = p[1] - c->centre[1], z = p[2] - c->centre[2];
  float at[3];
  for (int j = 0; j < 3; j++)
    at[j] = fmaf(c->axes[6 + j], z, fmaf(c->axes[j], x, c->axes[3 + j] * y));
  return (fmaf(at[1], at[1], at[2] * at[2]) < c->radius2) & (at[0] > c->low) & (at[0] < c->high);
}

#endif
