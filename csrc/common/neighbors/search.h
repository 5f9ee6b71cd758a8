// What the neighbour searches of both devices share.
#ifndef PCOPS_COMMON_NEIGHBORS_SEARCH_H
#define PCOPS_COMMON_NEIGHBORS_SEARCH_H

#include "common/clouds.h"
#include "pcops/neighbors.h"

// Ranks after every real index, and is written out as -1.
enum { PCOPS_NO_POINT = INT32_MAX };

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
         a->lengths.dtype == b->lengths.dtype;
}

// A ball that holds much of its cloud fills sooner by reading points in order than through the
// index. This judges from the `hits` among the first `scanned` of `n` points: reading on costs
// about k * scanned / hits, and the index about 8 for each point in the ball.
PCOPS_INLINE bool pcops_ball_is_dense(int hits, int scanned, int n, int k) {
  const float fraction = (float)hits / (float)scanned;
  return fraction * 256 > 1 && 8 * fraction * fraction * (float)n > (float)k;
}

#endif
