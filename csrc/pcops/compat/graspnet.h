// GraspNet's search for the points within a gripper's cylinder.
#ifndef PCOPS_COMPAT_GRASPNET_H
#define PCOPS_COMPAT_GRASPNET_H

#include "pcops/core.h"

// With (h, u, v) = (point - query) * rotation, the k lowest indices with low < h < high and
// u² + v² < radius². A row is padded with its first index, or is all 0 if it has none.
typedef struct {
  int64_t batch, n, m, k;  // n and k are below 2^31
  float radius, low, high;
  const float* points;     // (batch, n, 3)
  const float* queries;    // (batch, m, 3)
  const float* rotations;  // (batch, m, 3, 3)
  int32_t* idx;            // (batch, m, k)
} pcops_graspnet_cylinders_args;

PCOPS_API pcops_status pcops_graspnet_cylinders(pcops_context* ctx,
                                                const pcops_graspnet_cylinders_args* args);

#endif
