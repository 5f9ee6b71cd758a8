// What the neighbour searches of both devices share.
#ifndef PCOPS_COMMON_NEIGHBORS_SEARCH_H
#define PCOPS_COMMON_NEIGHBORS_SEARCH_H

#include "common/clouds.h"
#include "pcops/neighbors.h"

// Ranks after every real index, and is written out as -1.
enum { PCOPS_NO_POINT = INT32_MAX };

// kNN or ball query, for the kernels that serve both. A ball query is a kNN among the points in the
// ball, all of which count as equally near, and has no `dist2`.
typedef struct {
  pcops_knn_args knn;
  bool is_ball, keep_coincident;
  double min_radius, radius;
} pcops_search_args;

static inline pcops_search_args pcops_ball_search(const pcops_ball_query_args* a) {
  const pcops_search_args search = {
      {a->pairs, a->k, NULL, a->idx}, true, a->keep_coincident, a->min_radius, a->radius};
  return search;
}

// The first step of pcops_chamfer: two searches with k = 1, whose clouds are swapped.
typedef struct {
  pcops_knn_args from[2];
} pcops_mutual_nearest_args;

// The last step of pcops_chamfer, which fills its `distance` and `weight`.
typedef struct {
  pcops_chamfer_args chamfer;
  void* dist2[2];
} pcops_chamfer_mean_args;

// Whether queries and points are one array, so that one ordering serves both.
PCOPS_INLINE bool pcops_is_self_search(const pcops_cloud_pairs* pairs) {
  const pcops_clouds *a = &pairs->query, *b = &pairs->points;
  return a->data == b->data && a->size == b->size && a->lengths.data == b->lengths.data &&
         a->lengths.dtype == b->lengths.dtype && a->ptr.data == b->ptr.data;
}

// The place of a caller's `index` in the cloud of `n` rows that starts at the index `first`, or -1.
// Anything outside the cloud but -1 itself is reported.
PCOPS_INLINE int64_t pcops_neighbor_in_cloud(int64_t index, int64_t first, int64_t n,
                                             pcops_fault_flag flag) {
  if (index >= first && index - first < n) return index - first;
  return pcops_checked_index(index, 0, flag);
}

// A ball that holds much of its cloud fills sooner by reading points in order than through the
// index. This judges from the `hits` among the first `scanned` of `n` points: reading on costs
// about k * scanned / hits, and the index about 8 for each point in the ball.
PCOPS_INLINE bool pcops_ball_is_dense(int hits, int scanned, int n, int k) {
  const float fraction = (float)hits / (float)scanned;
  return fraction * 256 > 1 && 8 * fraction * fraction * (float)n > (float)k;
}

#endif
