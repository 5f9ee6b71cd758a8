// Variants: f32 f64
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/neighbors/index.h"
#include "cpu/neighbors/packets.h"
#include "cpu/neighbors/top_k.h"

// Sorting a cloud costs about as much as reading all of it for this many queries.
enum { FEW_QUERIES = 48 };
// Queries that are this many times fewer than the points lie too far apart to share a walk.
enum { SPARSE_QUERIES = 8 };
// A ball reads this many points in order before it judges whether to go on so.
enum { BALL_PROBE = 64 };

typedef struct {
  const pcops_cloud_pairs* pairs;
  const pcops_knn_args* knn;  // one of these two is set
  const pcops_ball_query_args* ball;
  pcops_fault_flag fault;
  spatial_index index;
  cloud_order queries;
  int64_t k;  // no more than a cloud holds
  real* storage;
} job;

// One query's walk through one cloud's tree. kNN ranks by distance; a ball gives every point the
// key 0, and so ranks by index.
typedef struct {
  const spatial_index* index;
  const leaf* leaves;
  const node* nodes;
  point query;
  candidates best;
  real inner, outer;  // of a ball, squared
  real core;          // a ball also holds what is no further than this
  int32_t from;       // a ball has dealt with all lower indices
} search;

PCOPS_INLINE vreal gap(const node* boxes, int axis, int child, real at) {
  const vreal below = vload(boxes->low[axis] + child) - at;
  return vmax(vmax(below, at - vload(boxes->high[axis] + child)), vsplat(0));
}

// Stores each child's least possible distance, and returns the children within `reach`.
PCOPS_INLINE unsigned measure_children(const node* boxes, point q, real reach, real* distances) {
  unsigned near = 0;
  for (int i = 0; i < NODE_CHILDREN; i += LANES) {
    const vreal d = vdist2(gap(boxes, 0, i, q.x), gap(boxes, 1, i, q.y), gap(boxes, 2, i, q.z));
    vstore(distances + i, d);
    near |= vbits(vle(d, vsplat(reach))) << i;
  }
  return near;
}

PCOPS_INLINE vreal measure_points(const leaf* points, int i, point q) {
  return vdist2(q.x - vload(points->at[0] + i), q.y - vload(points->at[1] + i),
                q.z - vload(points->at[2] + i));
}

// The least of `count` values, passing over NaN, and the places that hold it.
PCOPS_INLINE unsigned find_least(const real* values, int count, real* least) {
  vreal low = vsplat(INFINITY);
  for (int i = 0; i < count; i += LANES) low = vmin(vload(values + i), low);
  *least = vlowest(low);
  unsigned places = 0;
  for (int i = 0; i < count; i += LANES)
    places |= vbits(veq(vload(values + i), vsplat(*least))) << i;
  return places;
}

PCOPS_INLINE void scan_nearest(search* s, const leaf* points) {
  candidates* best = &s->best;
  real distances[LEAF_POINTS];
  unsigned near = 0;
  for (int i = 0; i < LEAF_POINTS; i += LANES) {
    const vreal d = measure_points(points, i, s->query);
    vstore(distances + i, d);
    near |= vbits(vle(d, vsplat(best->bound.key))) << i;
  }
  if (!near) return;
  if (best->k > 1) {
    offer(best, near, distances, points->index, 0);
    prune(best);
    return;
  }
  // A single neighbour is its own bound.
  real least = 0;
  for (near = find_least(distances, LEAF_POINTS, &least); near; near &= near - 1) {
    const candidate c = {least, points->index[__builtin_ctz(near)]};
    if (precedes(c, best->bound)) best->bound = c;
  }
  put(best->list, 0, best->bound);
  best->count = 1;
}

PCOPS_INLINE void scan_ball(search* s, const leaf* points) {
  unsigned inside = 0;
  for (int i = 0; i < LEAF_POINTS; i += LANES) {
    const vreal d = measure_points(points, i, s->query);
    inside |= vbits((vle(vsplat(s->inner), d) & vlt(d, vsplat(s->outer))) | vle(d, vsplat(s->core)))
              << i;
  }
  for (; inside; inside &= inside - 1) {
    const int32_t index = points->index[__builtin_ctz(inside)];
    put(s->best.list, s->best.count, (candidate){0, index});
    s->best.count += (index >= s->from) & (index < s->best.bound.index);
  }
  prune(&s->best);
}

static void descend_nearest(search* s, int level, int64_t place);
static void descend_ball(search* s, int level, int64_t place);

// Visits the children best first, for as long as one could hold a pair under the bound.
PCOPS_INLINE void descend(search* s, int level, int64_t place, bool ball) {
  const node* boxes = s->nodes + s->index->level_start[level] + place;
  real distances[NODE_CHILDREN];
  unsigned pending =
      measure_children(boxes, s->query, ball ? s->outer : s->best.bound.key, distances);
  while (pending) {
    int child = __builtin_ctz(pending);
    for (unsigned rest = pending & (pending - 1); rest; rest &= rest - 1) {
      const int i = __builtin_ctz(rest);
      child = (ball ? boxes->first[i] < boxes->first[child] : distances[i] < distances[child])
                  ? i
                  : child;
    }
    pending &= ~(1U << child);
    const candidate least = {ball ? 0 : distances[child], boxes->first[child]};
    if (least.key > s->best.bound.key) return;
    if (!precedes(least, s->best.bound)) continue;
    const int64_t below = place * NODE_CHILDREN + child;
    if (level > 0) {
      (ball ? descend_ball : descend_nearest)(s, level - 1, below);
    } else if (ball) {
      scan_ball(s, s->leaves + below);
    } else {
      scan_nearest(s, s->leaves + below);
    }
  }
}

static void descend_nearest(search* s, int level, int64_t place) {
  descend(s, level, place, false);
}
static void descend_ball(search* s, int level, int64_t place) { descend(s, level, place, true); }

// Queries follow the curve, so the last one's k neighbours, still in the list, bound this one's.
static void find_nearest(search* s, const real* points, int64_t dim) {
  candidates* best = &s->best;
  real limit = best->count == best->k ? 0 : INFINITY;
  for (int64_t i = 0; i < best->count; i++) {
    const real d = dist2_between(s->query, load_point(points + best->list.index[i] * dim, dim));
    limit = d > limit ? d : limit;
  }
  restart(best, limit);
  descend_nearest(s, s->index->levels - 1, 0);
  if (best->k > 1) settle(best);
}

// Writes the ball's indices and returns their number.
static int64_t find_ball(search* s, const real* points, int32_t length, int64_t k, int64_t* idx) {
  int64_t count = 0;
  int32_t i = 0;
  do {
    for (const int64_t end = pcops_min((int64_t)i + BALL_PROBE, length); i < end && count < k;
         i++) {
      const real d = dist2_between(s->query, load_point(points + (int64_t)i * 3, 3));
      idx[count] = i;
      count += ((s->inner <= d) & (d < s->outer)) | (d <= s->core);
    }
    if (count == k || i == length) return count;
  } while (pcops_ball_is_dense((int)count, i, length, (int)k));
  s->from = i;
  s->best.k = k - count;
  restart(&s->best, 0);
  descend_ball(s, s->index->levels - 1, 0);
  settle(&s->best);
  for (int64_t j = 0; j < s->best.count; j++) idx[count + j] = s->best.list.index[j];
  return count + s->best.count;
}

// Answers the queries from place `begin` to `end` in cloud b's order.
static void search_cloud(const job* work, int64_t b, int64_t begin, int64_t end, real* storage) {
  const pcops_cloud_pairs* pairs = work->pairs;
  const int64_t first_row = cloud_first_row(&pairs->query, b), dim = pairs->dim;
  const real* points = CLOUD_POINTS(real, &pairs->points, b, dim);
  const int32_t length = (int32_t)cloud_length(&pairs->points, b, work->fault);
  search s = {.index = &work->index,
              .leaves = work->index.leaves + b * work->index.leaf_count,
              .nodes = work->index.nodes + b * work->index.node_count,
              .best = make_candidates(storage, work->k)};
  if (work->ball) {
    s.inner = (real)work->ball->min_radius * (real)work->ball->min_radius;
    s.outer = (real)work->ball->radius * (real)work->ball->radius;
    s.core = work->ball->keep_coincident ? 0 : -1;
  }
  for (int64_t place = begin; place < end; place++) {
    const int64_t row = first_row + work->queries.order[first_row + place];
    const bool usable = place < work->queries.usable[b];
    s.query = load_point((const real*)pairs->query.data + row * dim, dim);
    if (work->ball) {
      int64_t* idx = work->ball->idx + row * work->ball->k;
      const int64_t count = usable ? find_ball(&s, points, length, work->k, idx) : 0;
      memset(idx + count, -1, (size_t)(work->ball->k - count) * sizeof *idx);
      continue;
    }
    if (usable) {
      find_nearest(&s, points, dim);
    } else {
      s.best.count = 0;
    }
    write_neighbors(&s.best, work->knn, row);
  }
}

static void search_range(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const pcops_clouds* queries = &work->pairs->query;
  for (int64_t b = cloud_of_row(queries, begin); cloud_first_row(queries, b) < end; b++) {
    const int64_t first = cloud_first_row(queries, b);
    search_cloud(work, b, pcops_max(begin - first, 0),
                 pcops_min(end - first, cloud_rows(queries, b)),
                 work->storage + worker * candidates_size(work->k));
  }
}

static bool many_queries(const pcops_cloud_pairs* pairs) { return pairs->query.size > FEW_QUERIES; }

// Orders the points, and then the queries.
static pcops_status order_both(pcops_context* ctx, const pcops_cloud_pairs* pairs, bool along_curve,
                               cloud_order orders[2]) {
  PCOPS_TRY(PCOPS_VARIANT(pcops_order_clouds)(ctx, &pairs->points, pairs->batch, pairs->dim,
                                              along_curve, orders));
  orders[1] = orders[0];
  if (pcops_is_self_search(pairs)) return PCOPS_OK;
  return PCOPS_VARIANT(pcops_order_clouds)(ctx, &pairs->query, pairs->batch, pairs->dim,
                                           along_curve, orders + 1);
}

static pcops_status search_all(pcops_context* ctx, job work, int64_t k, cloud_order points) {
  const pcops_cloud_pairs* pairs = work.pairs;
  PCOPS_TRY(PCOPS_VARIANT(pcops_index_clouds)(ctx, &pairs->points, pairs->batch, pairs->dim, points,
                                              &work.index));
  const int64_t rows = pairs->batch * pairs->query.size;
  pcops_prefer_huge_pages(work.knn ? work.knn->idx : work.ball->idx,
                          rows * k * (int64_t)sizeof(int64_t));
  if (work.knn) pcops_prefer_huge_pages(work.knn->dist2, rows * k * (int64_t)sizeof(real));
  if (work.knn && k <= PACKET_MAX_K && many_queries(pairs) &&
      SPARSE_QUERIES * pairs->query.size >= pairs->points.size) {
    PCOPS_VARIANT(pcops_search_packets)(ctx, work.knn, &work.index, work.queries);
    return PCOPS_OK;
  }
  work.fault = ctx->fault;
  work.k = pcops_clamp(pairs->points.size, 1, k);
  PCOPS_TRY_ALLOCATE(ctx, work.storage, pcops_min(ctx->threads, rows) * candidates_size(work.k));
  pcops_parallel(ctx, rows, many_queries(pairs) ? 8192 / (work.k + 16) : 4, search_range, &work);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_knn)(pcops_context* ctx, const pcops_knn_args* args) {
  cloud_order orders[2];
  PCOPS_TRY(order_both(ctx, &args->pairs, many_queries(&args->pairs), orders));
  const job work = {.pairs = &args->pairs, .knn = args, .queries = orders[1]};
  return search_all(ctx, work, args->k, orders[0]);
}

pcops_status PCOPS_VARIANT(pcops_mutual_nearest)(pcops_context* ctx,
                                                 const pcops_mutual_nearest_args* args) {
  cloud_order orders[2];
  PCOPS_TRY(order_both(ctx, &args->from[0].pairs, true, orders));
  for (int side = 0; side < 2; side++) {
    const pcops_knn_args* knn = args->from + side;
    const job work = {.pairs = &knn->pairs, .knn = knn, .queries = orders[1 - side]};
    PCOPS_TRY(search_all(ctx, work, 1, orders[side]));
  }
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_ball_query)(pcops_context* ctx,
                                             const pcops_ball_query_args* args) {
  cloud_order orders[2];
  PCOPS_TRY(order_both(ctx, &args->pairs, many_queries(&args->pairs), orders));
  const job work = {.pairs = &args->pairs, .ball = args, .queries = orders[1]};
  return search_all(ctx, work, args->k, orders[0]);
}
