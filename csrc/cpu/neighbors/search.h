// What kNN and ball query share: one query's walk through the tree, and the loop over queries.
#ifndef PCOPS_CPU_NEIGHBORS_SEARCH_H
#define PCOPS_CPU_NEIGHBORS_SEARCH_H

#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/neighbors/ball.h"
#include "cpu/neighbors/choose.h"
#include "cpu/neighbors/top_k.h"

// One query's walk through one cloud's tree. kNN ranks by distance; a ball gives every point the
// key 0, and so ranks by index.
typedef struct {
  const spatial_index* index;  // of this cloud
  const leaf* leaves;
  const node* nodes;
  point query;
  candidates best;
  ball shape;
  int32_t from;  // a ball has dealt with all lower indices
} search;

PCOPS_INLINE vreal gap(const node* boxes, int axis, int child, real at) {
  const vreal below = vload(boxes->low[axis] + child) - at;
  return vmax(vmax(below, at - vload(boxes->high[axis] + child)), vsplat(0));
}

// Stores each child's least possible distance, and returns the children within `max_dist2`.
PCOPS_INLINE unsigned measure_children(const node* boxes, point q, real max_dist2,
                                       real* distances) {
  unsigned near = 0;
  for (int i = 0; i < NODE_CHILDREN; i += LANES) {
    const vreal d = vdist2(gap(boxes, 0, i, q.x), gap(boxes, 1, i, q.y), gap(boxes, 2, i, q.z));
    vstore(distances + i, d);
    near |= vbits(vle(d, vsplat(max_dist2))) << i;
  }
  return near;
}

PCOPS_INLINE vreal measure_points(const leaf* points, int i, point q) {
  return vdist2(q.x - vload(points->at[0] + i), q.y - vload(points->at[1] + i),
                q.z - vload(points->at[2] + i));
}

// Takes node `place` of a level, or that leaf if `level` is -1.
typedef void (*visitor)(search* s, int level, int64_t place);

// Visits the children best first, for as long as one could hold a pair under the bound. `by_index`
// and `visit` are constants, so each kind of search gets its own code.
PCOPS_INLINE void descend(search* s, int level, int64_t place, bool by_index, visitor visit) {
  const node* boxes = s->nodes + s->index->level_start[level] + place;
  real distances[NODE_CHILDREN];
  unsigned pending =
      measure_children(boxes, s->query, by_index ? s->shape.outer : s->best.bound.key, distances);
  while (pending) {
    int child = __builtin_ctz(pending);
    for (unsigned rest = pending & (pending - 1); rest; rest &= rest - 1) {
      const int i = __builtin_ctz(rest);
      child = (by_index ? boxes->first[i] < boxes->first[child] : distances[i] < distances[child])
                  ? i
                  : child;
    }
    pending &= ~(1U << child);
    const candidate least = {by_index ? 0 : distances[child], boxes->first[child]};
    if (least.key > s->best.bound.key) return;
    if (!precedes(least, s->best.bound)) continue;
    visit(s, level - 1, place * NODE_CHILDREN + child);
  }
}

typedef struct job job;
struct job {
  const pcops_cloud_pairs* pairs;
  const void* args;
  // Answers the queries from place `begin` to `end` in cloud b's order.
  void (*search_cloud)(const job* work, search s, int64_t b, int64_t begin, int64_t end);
  spatial_index index;
  cloud_order queries;
  pcops_fault_flag fault;
  int64_t k;  // no more than a cloud holds
  real* storage;
};

static inline void search_range(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const pcops_clouds* queries = &work->pairs->query;
  for (int64_t row = begin; row < end;) {
    const int64_t b = cloud_of_row(queries, work->pairs->batch, row);
    const spatial_index* index = work->index.clouds + b;
    const search s = {
        .index = index,
        .leaves = index->leaves,
        .nodes = index->nodes,
        .best = make_candidates(work->storage + worker * candidates_size(work->k), work->k)};
    const int64_t first = cloud_first_row(queries, b);
    const int64_t last = pcops_min(end, cloud_first_row(queries, b + 1));
    work->search_cloud(work, s, b, row - first, last - first);
    row = last;
  }
}

// Orders the points, and then the queries.
static inline pcops_status order_both(pcops_context* ctx, const pcops_cloud_pairs* pairs,
                                      bool along_curve, cloud_order orders[2]) {
  PCOPS_TRY(PCOPS_VARIANT(pcops_order_clouds)(ctx, &pairs->points, pairs->batch, pairs->dim,
                                              along_curve, orders));
  orders[1] = orders[0];
  if (pcops_is_self_search(pairs)) return PCOPS_OK;
  return PCOPS_VARIANT(pcops_order_clouds)(ctx, &pairs->query, pairs->batch, pairs->dim,
                                           along_curve, orders + 1);
}

// Runs a job that has everything up to its `queries`.
static inline pcops_status search_each_query(pcops_context* ctx, job work, int64_t k) {
  const pcops_cloud_pairs* pairs = work.pairs;
  const int64_t rows = clouds_rows(&pairs->query, pairs->batch);
  work.fault = ctx->fault;
  work.k = pcops_clamp(pairs->points.size, 1, k);
  PCOPS_TRY_ALLOCATE(ctx, work.storage, pcops_min(ctx->threads, rows) * candidates_size(work.k));
  // Few queries each read all of their cloud.
  const int64_t steps = work.k + 16 + (many_queries(pairs) ? 0 : 2048 + pairs->points.size / 16);
  pcops_parallel(ctx, rows, 8192 / steps, search_range, &work);
  return PCOPS_OK;
}

#endif
