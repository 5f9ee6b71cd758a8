// Exact neighbour search between the clouds of two batches.
//
// The squared distance is fma(dz, dz, fma(dx, dx, dy * dy)) in three dimensions, and one FMA per
// axis, in order, in any other. A point with a NaN or infinite coordinate is no neighbour and finds
// none. Results are the same on every device.
#ifndef PCOPS_NEIGHBORS_H
#define PCOPS_NEIGHBORS_H

#include "pcops/clouds.h"

typedef struct {
  int64_t batch, dim;          // dim is from 1 to 2^31 - 1
  pcops_dtype dtype;           // PCOPS_F32 or PCOPS_F64, of every floating array
  pcops_clouds query, points;  // both padded or both packed, each with fewer than 2^31 rows
} pcops_cloud_pairs;

// The k nearest points of each query, by distance and then index, padded with inf and -1.
typedef struct {
  pcops_cloud_pairs pairs;
  int64_t k;     // below 2^31
  void* dist2;   // (batch, query.size, k)
  int64_t* idx;  // (batch, query.size, k)
} pcops_knn_args;

// The k lowest indices with min_radius² <= d² < radius², ascending, padded with -1. The radii are
// rounded to `dtype` and then squared.
typedef struct {
  pcops_cloud_pairs pairs;
  int64_t k;
  double min_radius, radius;
  bool keep_coincident;  // whether d² = 0 counts whatever the radii
  int64_t* idx;          // (batch, query.size, k)
} pcops_ball_query_args;

// The gradient of the sum of grad * |query - points[idx]|², to which an index of -1 adds nothing.
// Lengths are not read. If a cloud's one `grad` is NaN, so is every row of its `grad_query`.
typedef struct {
  pcops_cloud_pairs pairs;
  int64_t k;
  pcops_indices idx;  // (batch, query.size, k)
  const void* grad;   // as `idx`, or (batch) if `grad_per_cloud`
  bool grad_per_cloud;
  bool deterministic;  // on CUDA, this needs `idx` to hold fewer than 2^31 elements
  void* grad_query;    // as the queries, or NULL
  void* grad_points;   // as the points, or NULL
} pcops_knn_backward_args;

// Side 0 is `query` and side 1 is `points`. A side's mean runs over those of its points that have a
// nearest neighbour on the other side, and is 0 if none has. But a pair's distance and weights are
// NaN if either cloud has an infinite coordinate, or has points and no finite one.
typedef struct {
  pcops_cloud_pairs pairs;
  void* distance;   // (batch): the sum of both sides' mean squared distances
  int64_t* idx[2];  // (batch, size): each point's nearest neighbour, or -1
  void* weight;     // (2, batch): what one term counts in its side's mean
} pcops_chamfer_args;

PCOPS_API pcops_status pcops_knn(pcops_context* ctx, const pcops_knn_args* args);
PCOPS_API pcops_status pcops_ball_query(pcops_context* ctx, const pcops_ball_query_args* args);
PCOPS_API pcops_status pcops_knn_backward(pcops_context* ctx, const pcops_knn_backward_args* args);
PCOPS_API pcops_status pcops_chamfer(pcops_context* ctx, const pcops_chamfer_args* args);

#endif
