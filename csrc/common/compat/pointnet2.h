// Turns native samples and neighbours into those of the PointNet++ extensions, element by element.
#ifndef PCOPS_COMMON_COMPAT_POINTNET2_H
#define PCOPS_COMMON_COMPAT_POINTNET2_H

#include <math.h>

#include "common/clouds.h"
#include "common/compat/tie_order.h"
#include "common/distance.h"
#include "pcops/compat/pointnet2.h"

// Sampling the cloud in the old order of ties, with ties to the lowest index, gives the old result.
// pcops_pointnet2_rank fills `by_rank` and `ranked`, and pcops_pointnet2_unrank turns `picks` into
// `out`.
typedef struct {
  pcops_pointnet2_sample_args call;
  int64_t dims;
  pcops_clouds clouds, outputs;  // open, and for their bounds only
  int32_t* by_rank;              // (n): the point of each rank, counted within its cloud
  void* ranked;                  // as `points`, with NaN for a skipped point
  int64_t* picks;                // as `out`: the samples of `ranked`
} pointnet2_sampling;

PCOPS_INLINE int64_t pointnet2_point_of_rank(const pcops_pointnet2_sample_args* a, int64_t n,
                                             int64_t rank) {
  if (a->cluster) return tie_point_of_plain_rank((uint32_t)n, (uint32_t)a->threads, (uint32_t)rank);
  return tie_point_of_rank(tie_order_of(n, a->threads), (uint32_t)rank);
}

// The native distance adds y before x, so swapping them makes it add its axes in order.
PCOPS_INLINE int64_t pointnet2_source_axis(const pointnet2_sampling* a, int64_t axis) {
  return a->call.cluster && a->dims == 3 && axis < 2 ? 1 - axis : axis;
}

// The entry of `out` for a rank of cloud `b`. An empty cloud has only 0 to give, or if packed -1.
PCOPS_INLINE int32_t pointnet2_index_of_rank(const pointnet2_sampling* a, int64_t b, int64_t rank) {
  if (cloud_rows(&a->clouds, b) == 0) return clouds_are_packed(&a->clouds) ? -1 : 0;
  const int64_t first = cloud_first_index(&a->clouds, b);
  return (int32_t)(first + a->by_rank[first + rank]);
}

// The native results from which a search's outputs are written.
typedef struct {
  pcops_pointnet2_ball_query_args call;
  int64_t* idx;
} pointnet2_balls;

typedef struct {
  pcops_pointnet2_knn_args call;
  void* dist2;
  int64_t* idx;
} pointnet2_neighbors;

PCOPS_INLINE bool pointnet2_near_origin(double squared_norm) { return squared_norm <= 1e-3; }

// `first` is the first entry of the ball that holds slot `at`.
PCOPS_INLINE void pointnet2_pad_at(const pointnet2_balls* a, int64_t at, int64_t first) {
  const int64_t index = a->idx[at] >= 0 ? a->idx[at] : first;
  if (index >= 0 || !a->call.keep_empty) a->call.idx[at] = (int32_t)pcops_max(index, 0);
}

PCOPS_INLINE void pointnet2_neighbor_at(const pointnet2_neighbors* a, int64_t from, int64_t to) {
  const pcops_pointnet2_knn_args* call = &a->call;
  const int64_t index = a->idx[from];
  if (call->idx_dtype == PCOPS_I64) {
    ((int64_t*)call->idx)[to] = pcops_max(index, 0);
  } else {
    ((int32_t*)call->idx)[to] = (int32_t)pcops_max(index, 0);
  }
  if (call->pairs.dtype == PCOPS_F64) {
    const double dist2 = ((const double*)a->dist2)[from];
    ((double*)call->dist)[to] = index < 0 ? call->missing : call->root ? sqrt(dist2) : dist2;
  } else {
    const float dist2 = ((const float*)a->dist2)[from];
    ((float*)call->dist)[to] = index < 0 ? (float)call->missing : call->root ? sqrtf(dist2) : dist2;
  }
}

#endif
