// Reorders clouds for the PointNet++ order of ties, and pads native neighbours as it did.
//
// Variants: f32 f64
#include "common/compat/pointnet2.h"

#include "cpu/base/parallel.h"
#include "cpu/neighbors/index.h"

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
  for (int64_t at = begin, b = cloud_of_row(&a.clouds, a.call.batch, at); at < end; b++) {
    const int64_t first = cloud_first_row(&a.clouds, b);
    const int32_t* by_rank = a.by_rank + cloud_first_index(&a.clouds, b);
    for (const int64_t stop = pcops_min(first + cloud_rows(&a.clouds, b), end); at < stop; at++) {
      const real* p = (const real*)a.call.points + (first + by_rank[at - first]) * a.dims;
      real* out = (real*)a.ranked + at * a.dims;
      if (a.call.cluster) {
        for (int64_t c = 0; c < a.dims; c++) out[c] = p[pointnet2_source_axis(&a, c)];
      } else {
        memcpy(out, p, 3 * sizeof(real));
      }
      if (at > first && skipped(&a.call, p)) out[0] = NAN;
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_pointnet2_rank)(pcops_context* ctx, const pointnet2_sampling* a) {
  const int64_t tables = clouds_are_packed(&a->clouds) ? a->call.batch : 1;
  for (int64_t b = 0; b < tables; b++) {
    const int64_t n = cloud_rows(&a->clouds, b);
    const int64_t step =
        a->call.cluster ? a->call.threads : (int64_t)1 << tie_order_of(n, a->call.threads).bits;
    int32_t* by_rank = a->by_rank + cloud_first_index(&a->clouds, b);
    // A thread's points are neighbours in rank, so only the first of each run needs the search.
    for (int64_t rank = 0; rank < n;) {
      int64_t k = pointnet2_point_of_rank(&a->call, n, rank);
      for (; k < n; k += step) by_rank[rank++] = (int32_t)k;
    }
  }
  pcops_parallel(ctx, clouds_rows(&a->clouds, a->call.batch), CHUNK_POINTS, rank_chunk, (void*)a);
  return PCOPS_OK;
}

// Whether the cloud had run out by pick j. Running distances only fall, so it then stays so.
static bool ran_out(const real* points, int64_t dims, const int64_t* picks, int64_t j) {
  if (picks[j] < 0) return true;
  const real* p = points + picks[j] * dims;
  for (int64_t i = 0; i < j; i++) {
    const real* q = points + picks[i] * dims;
    int64_t c = 0;
    while (c < dims && (p[c] - q[c]) * (p[c] - q[c]) == 0) c++;
    if (c == dims) return true;
  }
  return false;
}

static int64_t best_eligible_rank(const pointnet2_sampling* a, const real* cloud, int64_t n) {
  for (int64_t rank = 0; rank < n; rank++) {
    const real* p = cloud + rank * a->dims;
    if (all_finite(p, a->dims) && !skipped(&a->call, p)) return rank;
  }
  return 0;
}

static void unrank_clouds(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pointnet2_sampling* work = state;
  for (int64_t b = begin; b < end; b++) {
    const int64_t base = cloud_first_index(&work->clouds, b), m = cloud_rows(&work->outputs, b);
    const int64_t first = cloud_first_row(&work->outputs, b);
    const real* cloud = (const real*)work->ranked + cloud_first_row(&work->clouds, b) * work->dims;
    const int64_t* picks = work->picks + first;
    int64_t distinct = 0, limit = m;
    for (int64_t j = limit - 1; distinct < limit; j = (distinct + limit) / 2) {
      if (ran_out(cloud - base * work->dims, work->dims, picks, j)) {
        limit = j;
      } else {
        distinct = j + 1;
      }
    }
    const int64_t repeated = best_eligible_rank(work, cloud, cloud_rows(&work->clouds, b));
    for (int64_t j = 0; j < m; j++) {
      const int64_t rank = j < distinct ? picks[j] - base : repeated;
      work->call.out[first + j] = pointnet2_index_of_rank(work, b, rank);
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
