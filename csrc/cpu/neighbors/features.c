// kNN and ball query in more than three dimensions, by brute force.
//
// Variants: f32 f64
#include "common/neighbors/kernels.h"
#include "cpu/base/parallel.h"
#include "cpu/neighbors/ball.h"
#include "cpu/neighbors/index.h"
#include "cpu/neighbors/top_k.h"

// A tile's sums for a group of queries fill half the vector registers.
enum { VECTORS = 2, TILE = VECTORS * LANES, GROUP = 4 };

typedef struct {
  const pcops_search_args* args;
  pcops_fault_flag fault;
  int64_t k;
  real* tiles;  // (tiles, dim, TILE), NaN where there is no usable point
  real* storage;
} job;

static void transpose_tiles(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_clouds* points = &work->args->knn.pairs.points;
  const int64_t batch = work->args->knn.pairs.batch, dim = work->args->knn.pairs.dim;
  for (int64_t task = begin; task < end; task++) {
    const int64_t b = cloud_of_tile(points, batch, task, TILE);
    const int64_t start = (task - cloud_first_tile(points, b, TILE)) * TILE;
    const int64_t length = cloud_length(points, b, work->fault);
    if (start >= length) continue;
    const real* rows = CLOUD_POINTS(real, points, b, dim) + start * dim;
    real* tile = work->tiles + task * dim * TILE;
    for (int i = 0; i < TILE; i++) {
      const bool usable = start + i < length && all_finite(rows + i * dim, dim);
      for (int64_t d = 0; d < dim; d++) tile[d * TILE + i] = usable ? rows[i * dim + d] : NAN;
    }
  }
}

static void measure_tile(const real* tile, int64_t dim, const real* const* queries,
                         real distances[GROUP][TILE]) {
  vreal sums[GROUP][VECTORS] = {0};
  for (int64_t d = 0; d < dim; d++) {
    for (int q = 0; q < GROUP; q++) {
      for (int64_t v = 0; v < VECTORS; v++) {
        const vreal step = queries[q][d] - vload(tile + d * TILE + v * LANES);
        sums[q][v] = vfma(step, step, sums[q][v]);
      }
    }
  }
  memcpy(distances, sums, sizeof sums);
}

PCOPS_INLINE void offer_nearest(candidates* best, const real* distances, int64_t start) {
  unsigned near = 0;
  for (int i = 0; i < TILE; i += LANES) {
    near |= vbits(vle(vload(distances + i), vsplat(best->bound.key))) << i;
  }
  offer(best, near, distances, NULL, start);
  prune(best);
}

// Points come in order, so a ball that is full is finished, which a negative bound marks.
PCOPS_INLINE void offer_inside(candidates* best, const real* distances, int64_t start, ball shape) {
  static const real zeros[TILE];
  unsigned inside = 0;
  for (int i = 0; i < TILE; i += LANES) inside |= vbits(in_ball(shape, vload(distances + i))) << i;
  offer(best, inside, zeros, NULL, start);
  if (best->count >= best->k) best->bound.key = -1;
}

static void search_groups(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const pcops_cloud_pairs* pairs = &work->args->knn.pairs;
  const int64_t dim = pairs->dim;
  const ball shape =
      ball_of(work->args->min_radius, work->args->radius, work->args->keep_coincident);
  for (int64_t task = begin; task < end; task++) {
    const int64_t b = cloud_of_tile(&pairs->query, pairs->batch, task, GROUP);
    const int64_t first = (task - cloud_first_tile(&pairs->query, b, GROUP)) * GROUP;
    const int64_t m = cloud_rows(&pairs->query, b);
    if (first >= m) continue;
    const int64_t query_length = cloud_length(&pairs->query, b, work->fault);
    const int64_t length = cloud_length(&pairs->points, b, work->fault);
    const real* queries[GROUP];
    candidates best[GROUP];
    for (int64_t q = 0; q < GROUP; q++) {
      queries[q] = CLOUD_POINTS(real, &pairs->query, b, dim) + pcops_min(first + q, m - 1) * dim;
      real* storage = work->storage + ((int64_t)worker * GROUP + q) * candidates_size(work->k);
      best[q] = make_candidates(storage, work->k);
      restart(best + q, first + q < query_length && all_finite(queries[q], dim) ? INFINITY : -1);
    }
    const real* tiles = work->tiles + cloud_first_tile(&pairs->points, b, TILE) * dim * TILE;
    bool open = first < query_length;
    for (int64_t start = 0; open && start < length; start += TILE) {
      real distances[GROUP][TILE];
      measure_tile(tiles + start * dim, dim, queries, distances);
      open = false;
      for (int q = 0; q < GROUP; q++) {
        if (best[q].bound.key < 0) continue;
        open = true;
        if (work->args->is_ball) {
          offer_inside(best + q, distances[q], start, shape);
        } else {
          offer_nearest(best + q, distances[q], start);
        }
      }
    }
    for (int64_t q = 0; q < pcops_min(GROUP, m - first); q++) {
      settle(best + q);
      write_neighbors(best + q, &work->args->knn, cloud_first_row(&pairs->query, b) + first + q,
                      cloud_first_index(&pairs->points, b));
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_search_features)(pcops_context* ctx,
                                                  const pcops_search_args* args) {
  const pcops_cloud_pairs* pairs = &args->knn.pairs;
  job work = {
      .args = args, .fault = ctx->fault, .k = pcops_clamp(pairs->points.size, 1, args->knn.k)};
  pcops_note_kernel(CPU_KNN_FEATURES);
  const int64_t tiles = clouds_tiles(&pairs->points, pairs->batch, TILE);
  const int64_t groups = clouds_tiles(&pairs->query, pairs->batch, GROUP);
  PCOPS_TRY_ALLOCATE(ctx, work.tiles, tiles * pairs->dim * TILE);
  PCOPS_TRY_ALLOCATE(ctx, work.storage,
                     pcops_min(ctx->threads, groups) * GROUP * candidates_size(work.k));
  pcops_parallel(ctx, tiles, 1024 / pairs->dim, transpose_tiles, &work);
  const int64_t steps = pcops_ceil_div(pairs->points.size, TILE) * pairs->dim;
  pcops_parallel(ctx, groups, 8192 / (steps + 64), search_groups, &work);
  return PCOPS_OK;
}
