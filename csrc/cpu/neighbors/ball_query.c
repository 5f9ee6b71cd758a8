// Ball query in up to three dimensions: reads points in order while that fills a ball quickly, and
// then walks the tree.
//
// Variants: f32 f64
#include "common/neighbors/kernels.h"
#include "cpu/neighbors/search.h"

// A ball reads this many points in order before it judges whether to go on so.
enum { BALL_PROBE = 64 };

PCOPS_INLINE void scan_ball(search* s, const leaf* points) {
  unsigned inside = 0;
  for (int i = 0; i < LEAF_POINTS; i += LANES) {
    inside |= vbits(in_ball(s->shape, measure_points(points, i, s->query))) << i;
  }
  for (; inside; inside &= inside - 1) {
    const int32_t index = points->index[__builtin_ctz(inside)];
    put(s->best.list, s->best.count, (candidate){0, index});
    s->best.count += (index >= s->from) & (index < s->best.bound.index);
  }
  prune(&s->best);
}

static void descend_ball(search* s, int level, int64_t place);

PCOPS_INLINE void visit(search* s, int level, int64_t place) {
  if (level >= 0) {
    descend_ball(s, level, place);
  } else {
    scan_ball(s, s->leaves + place);
  }
}

static void descend_ball(search* s, int level, int64_t place) {
  descend(s, level, place, true, visit);
}

// Writes the ball's indices and returns their number.
PCOPS_INLINE int64_t find_ball(search* s, const real* points, int64_t dim, int32_t length,
                               int64_t k, int64_t* idx) {
  int64_t count = 0;
  int32_t i = 0;
  do {
    for (const int64_t end = pcops_min((int64_t)i + BALL_PROBE, length); i < end && count < k;
         i++) {
      const real d = dist2_between(s->query, load_point(points + i * dim, dim));
      idx[count] = i;
      count += ((s->shape.inner <= d) & (d < s->shape.outer)) | (d <= s->shape.core);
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

static void search_cloud(const job* work, search s, int64_t b, int64_t begin, int64_t end) {
  const pcops_ball_query_args* a = work->args;
  const int64_t dim = a->pairs.dim, first_index = cloud_first_index(&a->pairs.points, b);
  const real* points = CLOUD_POINTS(real, &a->pairs.points, b, dim);
  const int32_t length = (int32_t)cloud_length(&a->pairs.points, b, work->fault);
  const int64_t first_row = cloud_first_row(&a->pairs.query, b);
  s.shape = ball_of(a->min_radius, a->radius, a->keep_coincident);
  for (int64_t place = begin; place < end; place++) {
    const int64_t row = first_row + work->queries.order[first_row + place];
    s.query = load_point((const real*)a->pairs.query.data + row * dim, dim);
    int64_t* idx = a->idx + row * a->k;
    int64_t count = 0;
    if (place < work->queries.usable[b]) {
      count = dim == 3 ? find_ball(&s, points, 3, length, work->k, idx)
                       : find_ball(&s, points, dim, length, work->k, idx);
    }
    for (int64_t i = 0; first_index > 0 && i < count; i++) idx[i] += first_index;
    memset(idx + count, -1, (size_t)(a->k - count) * sizeof *idx);
  }
}

pcops_status PCOPS_VARIANT(pcops_ball_query)(pcops_context* ctx,
                                             const pcops_ball_query_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  const pcops_kernel usual = fastest_ball_query(args), kernel = pcops_forced_kernel(usual, usual);
  pcops_note_kernel(kernel);
  cloud_order orders[2];
  PCOPS_TRY(order_both(ctx, pairs, kernel == CPU_BALL_QUERY_SORTED, orders));
  job work = {.pairs = pairs, .args = args, .search_cloud = search_cloud, .queries = orders[1]};
  PCOPS_TRY(PCOPS_VARIANT(pcops_index_clouds)(ctx, &pairs->points, pairs->batch, pairs->dim,
                                              orders[0], &work.index));
  const int64_t slots = clouds_rows(&pairs->query, pairs->batch) * args->k;
  pcops_prefer_huge_pages(args->idx, slots * (int64_t)sizeof(int64_t));
  return search_each_query(ctx, work, args->k);
}
