// Clouds of up to three dimensions in Hilbert order, cut into leaves under a bounding volume
// hierarchy (BVH). For files that are built in the variants f32 and f64.
#ifndef PCOPS_CPU_NEIGHBORS_INDEX_H
#define PCOPS_CPU_NEIGHBORS_INDEX_H

#include "common/neighbors/search.h"
#include "cpu/base/simd.h"

enum { LEAF_POINTS = 32, NODE_CHILDREN = 16, MAX_LEVELS = 7 };

typedef struct {
  real x, y, z;
} point;

// An unused slot holds NaN and PCOPS_NO_POINT.
typedef struct {
  real at[3][LEAF_POINTS];
  int32_t index[LEAF_POINTS];
} leaf;

// An empty child spans from +inf to -inf, and its `first` is PCOPS_NO_POINT.
typedef struct {
  real low[3][NODE_CHILDREN], high[3][NODE_CHILDREN];
  int32_t first[NODE_CHILDREN];  // the lowest index in each child
} node;

// Child c of node i is leaf i * NODE_CHILDREN + c on level 0, and above it that node of the level
// below. The last level is one node. The counts are those of one cloud, and never 0.
//
// The index of a batch has the counts of its largest cloud, and `clouds[b]` is that of cloud b. The
// clouds' leaves lie end to end, as do their nodes, and `clouds[batch]` points past the last.
typedef struct spatial_index spatial_index;
struct spatial_index {
  const leaf* leaves;
  const node* nodes;
  int64_t leaf_count, node_count;
  int levels;
  int64_t level_start[MAX_LEVELS + 1];
  const spatial_index* clouds;
};

// Cloud b's rows of `order` hold a permutation, counted from the cloud's start, that opens with the
// `usable[b]` finite points within its length.
typedef struct {
  int32_t* order;   // (batch, size)
  int32_t* usable;  // (batch)
} cloud_order;

// The least and greatest lane, none being NaN.
PCOPS_INLINE real vlowest(vreal v) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half > 0; half /= 2) {
    vreal other = v;
    FOR_LANES(i) other[i] = v[i ^ half];
    v = vmin(v, other);
  }
  return v[0];
}
PCOPS_INLINE real vhighest(vreal v) { return -vlowest(-v); }

PCOPS_INLINE bool all_finite(const real* row, int64_t dim) {
  bool finite = true;
  for (int64_t d = 0; d < dim; d++) finite &= real_abs(row[d]) < INFINITY;
  return finite;
}

PCOPS_INLINE point load_point(const real* row, int64_t dim) {
  if (dim == 3) return (point){PCOPS_XYZ(row, 3)};
  return (point){PCOPS_XYZ(row, dim)};
}

PCOPS_INLINE real dist2_between(point a, point b) { return dist2(a.x - b.x, a.y - b.y, a.z - b.z); }

// Both take packed clouds once they are open. The usable points follow the curve if `along_curve`,
// and otherwise keep their order.
pcops_status PCOPS_VARIANT(pcops_order_clouds)(pcops_context* ctx, const pcops_clouds* clouds,
                                               int64_t batch, int64_t dim, bool along_curve,
                                               cloud_order* result);

pcops_status PCOPS_VARIANT(pcops_index_clouds)(pcops_context* ctx, const pcops_clouds* clouds,
                                               int64_t batch, int64_t dim, cloud_order order,
                                               spatial_index* result);

#endif
