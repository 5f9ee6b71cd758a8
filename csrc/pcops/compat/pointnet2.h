// Sampling and neighbour search with the conventions of the PointNet++ extensions.
#ifndef PCOPS_COMPAT_POINTNET2_H
#define PCOPS_COMPAT_POINTNET2_H

#include "pcops/neighbors.h"

// Furthest point sampling whose ties follow the old reduction tree: with T the largest power of two
// up to both n and `threads`, the smallest bit-reversed k mod T wins, then the smallest k. Once a
// cloud has no distinct point left, the first in that order that may be sampled repeats, or 0 if
// none may.
//
// With `ptr` and `sample_ptr` the clouds are packed, as in pcops/sampling.h: `n` is the number of
// all points, `m` that of all samples, and `out` holds rows.
typedef struct {
  int64_t batch, n, m;
  int threads;         // from 1 to 1024
  bool skip_origin;    // after the first sample, leave out points of squared norm up to 0.001
  pcops_dtype dtype;   // PCOPS_F32 or PCOPS_F64
  const void* points;  // (batch, n, 3)
  int32_t* out;        // (batch, m)
  pcops_indices ptr, sample_ptr;  // (batch + 1), both or neither
  // Follow torch_cluster, whose points have `dims` coordinates: the smallest k mod `threads` wins a
  // tie, then the smallest k, and a distance adds its axes in order.
  bool cluster;
  int64_t dims;
  pcops_indices starts;  // (batch), optional: a place in that order for each cloud, as in `out`
} pcops_pointnet2_sample_args;

PCOPS_API pcops_status pcops_pointnet2_sample(pcops_context* ctx,
                                              const pcops_pointnet2_sample_args* args);

// pcops_ball_query, with each ball padded with its first point.
typedef struct {
  pcops_cloud_pairs pairs;
  int64_t k;
  double min_radius, radius;
  bool keep_coincident;
  bool keep_empty;  // leave the row of an empty ball as it is, rather than fill it with 0
  int32_t* idx;     // (batch, query.size, k)
} pcops_pointnet2_ball_query_args;

PCOPS_API pcops_status pcops_pointnet2_ball_query(pcops_context* ctx,
                                                  const pcops_pointnet2_ball_query_args* args);

// pcops_knn, with index 0 for a missing neighbour.
typedef struct {
  pcops_cloud_pairs pairs;
  int64_t k;
  double missing;         // the distance of a missing neighbour
  bool root;              // give distances rather than their squares
  bool transposed;        // the outputs are (batch, k, query.size)
  void* dist;             // (batch, query.size, k)
  pcops_dtype idx_dtype;  // PCOPS_I32 or PCOPS_I64
  void* idx;              // as `dist`
} pcops_pointnet2_knn_args;

PCOPS_API pcops_status pcops_pointnet2_knn(pcops_context* ctx,
                                           const pcops_pointnet2_knn_args* args);

#endif
