// Turns native nearest neighbours into the chamfer extension's outputs.
#ifndef PCOPS_COMMON_COMPAT_CHAMFER_EXT_H
#define PCOPS_COMMON_COMPAT_CHAMFER_EXT_H

#include "common/distance.h"
#include "pcops/compat/chamfer_ext.h"

// One side of a chamfer call.
typedef struct {
  pcops_cloud_pairs pairs;
  const int64_t* found;
  void* dist2;
  int32_t* idx;
} chamfer_ext_side;

typedef struct {
  chamfer_ext_side sides[2];
} chamfer_ext_matches;

// A batch holds fewer than 2^31 points.
PCOPS_INLINE void chamfer_ext_match_at(const chamfer_ext_side* a, uint32_t i) {
  const pcops_cloud_pairs* pairs = &a->pairs;
  const int64_t index = a->found[i], cloud = i / (uint32_t)pairs->query.size;
  const int64_t from = (int64_t)i * 3, to = (cloud * pairs->points.size + index) * 3;
  const float none = pairs->points.size == 0 ? 0 : INFINITY;
  a->idx[i] = (int32_t)pcops_max(index, 0);
  if (pairs->dtype == PCOPS_F64) {
    const double *p = (const double*)pairs->query.data + from,
                 *q = (const double*)pairs->points.data;
    ((double*)a->dist2)[i] =
        index < 0 ? none : pcops_dist2_f64(p[0] - q[to], p[1] - q[to + 1], p[2] - q[to + 2]);
  } else {
    const float *p = (const float*)pairs->query.data + from, *q = (const float*)pairs->points.data;
    ((float*)a->dist2)[i] =
        index < 0 ? none : pcops_dist2_f32(p[0] - q[to], p[1] - q[to + 1], p[2] - q[to + 2]);
  }
}

#endif
