// Reorders clouds for the PointNet++ order of ties, and pads native neighbours as it did.
//
// Variants: f32 f64
#include "common/compat/pointnet2.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK_POINTS = 1 << 14 };

PCOPS_INLINE real norm2(real x, real y, real z) {
  return BY_REAL(pcops_dist2_f32, pcops_dist2_f64)(x, y, z);
}

PCOPS_INLINE bool skipped(const pcops_pointnet2_sample_args* a, const real* p) {
  return a->skip_origin && pointnet2_near_origin(norm2(p[0], p[1], p[2]));
}

static void rank_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pointnet2_sampling a = *(const pointnet2_sampling*)state;
  for (int64_t at = begin; at < end;) {
    const int64_t first = at / a.call.n * a.call.n, stop = pcops_min(first + a.call.n, end);
    for (; at < stop; at++) {
      const real* p = (const real*)a.call.points + (first + a.by_rank[at - first]) * 3;
      real* out = (real*)a.ranked + at * 3;
      memcpy(out, p, 3 * sizeof(real));
      if (at > first && skipped(&a.call, p)) out[0] = NAN;
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_pointnet2_rank)(pcops_context* ctx, const pointnet2_sampling* a) {
  const int64_t n = a->call.n;
  const tie_order order = tie_order_of(n, a->call.threads);
  // A thread's points are neighbours in rank, so only the first of each run needs the search.
  for (int64_t rank = 0; rank < n;) {
    int64_t k = tie_point_of_rank(order, (uint32_t)rank);
    for (; k < n; k += (int64_t)1 << order.bits) a->by_rank[rank++] = (int32_t)k;
  }
  pcops_parallel(ctx, a->call.batch * n, CHUNK_POINTS, rank_chunk, (void*)a);
  return PCOPS_OK;
}

// Whether the cloud had run out by pick j. Running distances only fall, so it then stays so.
static bool ran_out(const real* cloud, int64_t n, const int64_t* picks, int64_t j) {
  if ((uint64_t)picks[j] >= (uint64_t)n) return true;
  const real* p = cloud + picks[j] * 3;
  for (int64_t i = 0; i < j; i++) {
    const real* q = cloud + pcops_clamp(picks[i], 0, n - 1) * 3;
    if (norm2(p[0] - q[0], p[1] - q[1], p[2] - q[2]) == 0) return true;
  }
  return false;
}

static int64_t best_eligible_rank(const pcops_pointnet2_sample_args* a, const real* cloud) {
  for (int64_t rank = 0; rank < a->n; rank++) {
    const real* p = cloud + rank * 3;
    if (isfinite(p[0]) && isfinite(p[1]) && isfinite(p[2]) && !skipped(a, p)) return rank;
  }
  return 0;
}

static void unrank_clouds(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pointnet2_sampling* work = state;
  const pcops_pointnet2_sample_args* a = &work->call;
  for (int64_t b = begin; b < end; b++) {
    const real* cloud = (const real*)work->ranked + b * a->n * 3;
    const int64_t* picks = work->picks + b * a->m;
    int64_t distinct = 0, limit = a->m;
    for (int64_t j = limit - 1; distinct < limit; j = (distinct + limit) / 2) {
      if (ran_out(cloud, a->n, picks, j)) {
        limit = j;
      } else {
        distinct = j + 1;
      }
    }
    const int64_t repeated = best_eligible_rank(a, cloud);
    for (int64_t j = 0; j < a->m; j++) {
      const int64_t rank = j < distinct ? picks[j] : repeated;
      a->out[b * a->m + j] = a->n > 0 ? work->by_rank[rank] : 0;
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_pointnet2_unrank)(pcops_context* ctx,
                                                   const pointnet2_sampling* a) {
  pcops_parallel(ctx, a->call.batch, CHUNK_POINTS / 8 / a->call.m, unrank_clouds, (void*)a);
  return PCOPS_OK;
}

// These bodies copy their arguments, so that their stores cannot alias them.

static void pad_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pointnet2_balls a = *(const pointnet2_balls*)state;
  for (int64_t row = begin * a.call.k; row < end * a.call.k; row += a.call.k) {
    const int64_t first = a.idx[row];
    for (int64_t j = 0; j < a.call.k; j++) pointnet2_pad_at(&a, row + j, first);
  }
}

pcops_status PCOPS_VARIANT(pcops_pointnet2_pad)(pcops_context* ctx, const pointnet2_balls* a) {
  const int64_t rows = a->call.pairs.batch * a->call.pairs.query.size;
  pcops_parallel(ctx, rows, CHUNK_POINTS / a->call.k, pad_rows, (void*)a);
  return PCOPS_OK;
}

static void finish_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pointnet2_neighbors a = *(const pointnet2_neighbors*)state;
  const int64_t m = a.call.pairs.query.size, k = a.call.k;
  if (!a.call.transposed) {
    for (int64_t at = begin * k; at < end * k; at++) pointnet2_neighbor_at(&a, at, at);
    return;
  }
  // A few rows at a time, so that each line of the output is written whole.
  for (int64_t row = begin; row < end;) {
    const int64_t column = row % m, rows = pcops_min(pcops_min(end - row, m - column), 32);
    for (int64_t j = 0; j < k; j++) {
      const int64_t to = (row - column) * k + j * m + column;
      for (int64_t i = 0; i < rows; i++) pointnet2_neighbor_at(&a, (row + i) * k + j, to + i);
    }
    row += rows;
  }
}

pcops_status PCOPS_VARIANT(pcops_pointnet2_finish)(pcops_context* ctx,
                                                   const pointnet2_neighbors* a) {
  const int64_t rows = a->call.pairs.batch * a->call.pairs.query.size;
  pcops_parallel(ctx, rows, CHUNK_POINTS / a->call.k, finish_rows, (void*)a);
  return PCOPS_OK;
}
