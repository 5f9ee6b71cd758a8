// kNN in up to three dimensions.
//
// Variants: f32 f64
#include "common/neighbors/kernels.h"
#include "cpu/neighbors/search.h"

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

static void descend_nearest(search* s, int level, int64_t place);

PCOPS_INLINE void visit(search* s, int level, int64_t place) {
  if (level >= 0) {
    descend_nearest(s, level, place);
  } else {
    scan_nearest(s, s->leaves + place);
  }
}

static void descend_nearest(search* s, int level, int64_t place) {
  descend(s, level, place, false, visit);
}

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

static void search_cloud(const job* work, search s, int64_t b, int64_t begin, int64_t end) {
  const pcops_cloud_pairs* pairs = work->pairs;
  const int64_t first_row = cloud_first_row(&pairs->query, b), dim = pairs->dim;
  for (int64_t place = begin; place < end; place++) {
    const int64_t row = first_row + work->queries.order[first_row + place];
    s.query = load_point((const real*)pairs->query.data + row * dim, dim);
    if (place < work->queries.usable[b]) {
      find_nearest(&s, CLOUD_POINTS(real, &pairs->points, b, dim), dim);
    } else {
      s.best.count = 0;
    }
    write_neighbors(&s.best, work->args, row, cloud_first_index(&pairs->points, b));
  }
}

static pcops_status search_all(pcops_context* ctx, const pcops_knn_args* a, pcops_kernel kernel,
                               cloud_order points, cloud_order queries) {
  const pcops_cloud_pairs* pairs = &a->pairs;
  job work = {.pairs = pairs, .args = a, .search_cloud = search_cloud, .queries = queries};
  PCOPS_TRY(PCOPS_VARIANT(pcops_index_clouds)(ctx, &pairs->points, pairs->batch, pairs->dim, points,
                                              &work.index));
  const int64_t slots = clouds_rows(&pairs->query, pairs->batch) * a->k;
  pcops_prefer_huge_pages(a->idx, slots * (int64_t)sizeof(int64_t));
  pcops_prefer_huge_pages(a->dist2, slots * (int64_t)sizeof(real));
  pcops_note_kernel(kernel);
  if (kernel != CPU_KNN_PACKETS) return search_each_query(ctx, work, a->k);
  PCOPS_VARIANT(pcops_search_packets)(ctx, a, &work.index, queries);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_knn)(pcops_context* ctx, const pcops_knn_args* args) {
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest_knn, knn_can_run, args);
  cloud_order orders[2];
  PCOPS_TRY(order_both(ctx, &args->pairs, kernel != CPU_KNN_UNSORTED, orders));
  return search_all(ctx, args, kernel, orders[0], orders[1]);
}

// Both clouds are always sorted, once for both directions.
pcops_status PCOPS_VARIANT(pcops_mutual_nearest)(pcops_context* ctx,
                                                 const pcops_mutual_nearest_args* args) {
  cloud_order orders[2];
  PCOPS_TRY(order_both(ctx, &args->from[0].pairs, true, orders));
  for (int side = 0; side < 2; side++) {
    const pcops_knn_args* knn = args->from + side;
    const bool packets = PCOPS_CHOOSE(fastest_knn, knn_can_run, knn) == CPU_KNN_PACKETS;
    PCOPS_TRY(search_all(ctx, knn, packets ? CPU_KNN_PACKETS : CPU_KNN_SORTED, orders[side],
                         orders[1 - side]));
  }
  return PCOPS_OK;
}
