// Running distances in the spatial index. Each child of a node knows its furthest point, and a
// sample visits only the children whose boxes are nearer to it than that.
#ifndef PCOPS_CPU_SAMPLING_TREE_H
#define PCOPS_CPU_SAMPLING_TREE_H

#include "cpu/sampling/sampling.h"

// A slot is a place in a leaf, counted through the cloud.
typedef struct {
  real nearest;
  int32_t slot;
} furthest;

typedef struct {
  real nearest[NODE_CHILDREN];
  int32_t slot[NODE_CHILDREN];
} summary;

typedef struct {
  spatial_index index;  // of one cloud
  real* nearest;        // for each slot
  summary* summaries;   // for each node
} tree;

PCOPS_INLINE int32_t index_in(const tree* t, int32_t slot) {
  return t->index.leaves[(uint32_t)slot / LEAF_POINTS].index[(uint32_t)slot % LEAF_POINTS];
}

// The best of `count` distances, which belong to `slots` or, if that is NULL, to `first` onwards.
PCOPS_INLINE furthest best_of(const tree* t, const real* nearest, int count, const int32_t* slots,
                              int32_t first) {
  vreal highest = vload(nearest);
  for (int i = LANES; i < count; i += LANES) highest = vmax(highest, vload(nearest + i));
  const real top = vhighest(highest);
  uint32_t tied = 0;
  for (int i = 0; i < count; i += LANES) tied |= vbits(veq(vload(nearest + i), vsplat(top))) << i;
  int32_t best = slots ? slots[__builtin_ctz(tied)] : first + __builtin_ctz(tied);
  while ((tied &= tied - 1) && top >= 0) {
    const int32_t slot = slots ? slots[__builtin_ctz(tied)] : first + __builtin_ctz(tied);
    if (index_in(t, slot) < index_in(t, best)) best = slot;
  }
  return (furthest){top, best};
}

PCOPS_INLINE furthest best_in_leaf(const tree* t, int64_t place) {
  return best_of(t, t->nearest + place * LEAF_POINTS, LEAF_POINTS, NULL,
                 (int32_t)(place * LEAF_POINTS));
}

PCOPS_INLINE furthest best_in_node(const tree* t, const summary* children) {
  return best_of(t, children->nearest, NODE_CHILDREN, children->slot, 0);
}

static inline furthest reset_leaf(const tree* t, int64_t place, const bool* is_start) {
  for (int i = 0; i < LEAF_POINTS; i++) {
    const int32_t index = t->index.leaves[place].index[i];
    const bool available = index != PCOPS_NO_POINT && !is_start[index];
    t->nearest[place * LEAF_POINTS + i] = available ? INFINITY : UNAVAILABLE;
  }
  return best_in_leaf(t, place);
}

static inline furthest reset_node(const tree* t, int level, int64_t place, const bool* is_start) {
  const int64_t at = t->index.level_start[level] + place;
  for (int c = 0; c < NODE_CHILDREN; c++) {
    const int64_t child = place * NODE_CHILDREN + c;
    furthest best = {UNAVAILABLE, 0};
    if (t->index.nodes[at].first[c] != PCOPS_NO_POINT) {
      best = level > 0 ? reset_node(t, level - 1, child, is_start) : reset_leaf(t, child, is_start);
    }
    t->summaries[at].nearest[c] = best.nearest;
    t->summaries[at].slot[c] = best.slot;
  }
  return best_in_node(t, t->summaries + at);
}

PCOPS_INLINE furthest lower_leaf(const tree* t, int64_t place, point p) {
  const leaf* from = t->index.leaves + place;
  real* nearest = t->nearest + place * LEAF_POINTS;
  for (int i = 0; i < LEAF_POINTS; i += LANES) {
    const vreal d = vdist2(vload(from->at[0] + i) - p.x, vload(from->at[1] + i) - p.y,
                           vload(from->at[2] + i) - p.z);
    vstore(nearest + i, vmin(d, vload(nearest + i)));
  }
  return best_in_leaf(t, place);
}

PCOPS_INLINE vreal gap(const node* boxes, int axis, int c, real x) {
  return vmin(vmax(vsplat(x), vload(boxes->low[axis] + c)), vload(boxes->high[axis] + c)) - x;
}

// The children that a sample may lower. At distance 0 it lowers none, so the one that held it,
// whose summary is stale all the same, is found by its slot.
PCOPS_INLINE unsigned reached(const node* boxes, const summary* children, point p, int32_t slot) {
  unsigned mask = 0, held = 0;
  for (int c = 0; c < NODE_CHILDREN; c += LANES) {
    const vreal d = vdist2(gap(boxes, 0, c, p.x), gap(boxes, 1, c, p.y), gap(boxes, 2, c, p.z));
    mask |= vbits(vlt(d, vload(children->nearest + c))) << c;
  }
  for (int c = 0; slot >= 0 && c < NODE_CHILDREN; c++) {
    held |= (unsigned)(children->slot[c] == slot && children->nearest[c] == 0) << c;
  }
  return mask | held;
}

// `slot` is the sample's if it was taken at distance 0, and otherwise -1.
static inline furthest lower_node(const tree* t, int level, int64_t place, point p, int32_t slot) {
  const int64_t at = t->index.level_start[level] + place;
  summary* children = t->summaries + at;
  for (unsigned left = reached(t->index.nodes + at, children, p, slot); left; left &= left - 1) {
    const int c = __builtin_ctz(left);
    const int64_t child = place * NODE_CHILDREN + c;
    const furthest best =
        level > 0 ? lower_node(t, level - 1, child, p, slot) : lower_leaf(t, child, p);
    children->nearest[c] = best.nearest;
    children->slot[c] = best.slot;
  }
  return best_in_node(t, children);
}

PCOPS_INLINE point point_in(const tree* t, int32_t slot) {
  const leaf* from = t->index.leaves + (uint32_t)slot / LEAF_POINTS;
  const uint32_t i = (uint32_t)slot % LEAF_POINTS;
  return (point){from->at[0][i], from->at[1][i], from->at[2][i]};
}

PCOPS_INLINE point start_point(const sampled_cloud* cloud, int64_t m) {
  return load_point(sample_row(cloud, m), cloud->dims);
}

// The index of a batch, and scratch for sampling in it.
typedef struct {
  const pcops_context* ctx;
  const sampling_args* args;
  spatial_index index;
  workspace space;
  real* nearest;
  bool* is_start;
  uint8_t* threads;  // (batch): how many sample each cloud in rounds, or 0 if one does so alone
} forest;

// Has `threads` partitions work on each of those clouds, which must fill more than one node. The
// workspace must go by cloud.
pcops_status PCOPS_VARIANT(pcops_sample_in_rounds)(pcops_context* ctx, const forest* trees);

#endif
