// kNN in more than three dimensions, by brute force.
//
// Variants: f32 f64
#include "cpu/base/parallel.h"
#include "cpu/neighbors/index.h"
#include "cpu/neighbors/top_k.h"

// A tile's sums for a group of queries fill half the vector registers.
enum { VECTORS = 2, TILE = VECTORS * LANES, GROUP = 4 };

typedef struct {
  const pcops_knn_args* args;
  pcops_fault_flag fault;
  int64_t tile_count, group_count, k;
  real* tiles;  // (batch, tile_count, dim, TILE), NaN where there is no usable point
  real* storage;
} job;

static void transpose_tiles(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_clouds* points = &work->args->pairs.points;
  const int64_t dim = work->args->pairs.dim;
  for (int64_t task = begin; task < end; task++) {
    const int64_t b = task / work->tile_count, start = task % work->tile_count * TILE;
    const int64_t length = cloud_length(points, b, work->fault);
    const real* rows = CLOUD_POINTS(real, points, b, dim) + start * dim;
    real* tile = work->tiles + task * dim * TILE;
    for (int i = 0; i < TILE; i++) {
      const bool usable = start + i < length && all_finite(rows + i * dim, dim);
      for (int64_t d = 0; d < dim; d++) tile[d * TILE + i] = usable ? rows[i * dim + d] : NAN;
    }
  }
}

static void scan_tile(const real* tile, int64_t start, int64_t dim, const real* const* queries,
                      candidates* best) {
  vreal sums[GROUP][VECTORS] = {0};
  for (int64_t d = 0; d < dim; d++) {
    for (int q = 0; q < GROUP; q++) {
      for (int64_t v = 0; v < VECTORS; v++) {
        const vreal step = queries[q][d] - vload(tile + d * TILE + v * LANES);
        sums[q][v] = vfma(step, step, sums[q][v]);
      }
    }
  }
  real distances[GROUP][TILE];
  memcpy(distances, sums, sizeof sums);
  for (int q = 0; q < GROUP; q++) {
    unsigned near = 0;
    for (int i = 0; i < TILE; i += LANES) {
      near |= vbits(vle(vload(distances[q] + i), vsplat(best[q].bound.key))) << i;
    }
    offer(best + q, near, distances[q], NULL, start);
    prune(best + q);
  }
}

static void search_groups(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const pcops_cloud_pairs* pairs = &work->args->pairs;
  const int64_t m = pairs->query.size, dim = pairs->dim;
  for (int64_t task = begin; task < end; task++) {
    const int64_t b = task / work->group_count, first = task % work->group_count * GROUP;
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
    const real* tiles = work->tiles + b * work->tile_count * dim * TILE;
    for (int64_t start = 0; first < query_length && start < length; start += TILE) {
      scan_tile(tiles + start * dim, start, dim, queries, best);
    }
    for (int64_t q = 0; q < pcops_min(GROUP, m - first); q++) {
      settle(best + q);
      write_neighbors(best + q, work->args, cloud_first_row(&pairs->query, b) + first + q);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_knn_features)(pcops_context* ctx, const pcops_knn_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  job work = {.args = args,
              .fault = ctx->fault,
              .tile_count = pcops_ceil_div(pairs->points.size, TILE),
              .group_count = pcops_ceil_div(pairs->query.size, GROUP),
              .k = pcops_clamp(pairs->points.size, 1, args->k)};
  pcops_note_kernel(CPU_KNN_FEATURES);
  const int64_t tiles = pairs->batch * work.tile_count, groups = pairs->batch * work.group_count;
  PCOPS_TRY_ALLOCATE(ctx, work.tiles, tiles * pairs->dim * TILE);
  PCOPS_TRY_ALLOCATE(ctx, work.storage,
                     pcops_min(ctx->threads, groups) * GROUP * candidates_size(work.k));
  pcops_parallel(ctx, tiles, 1024 / pairs->dim, transpose_tiles, &work);
  pcops_parallel(ctx, groups, 8192 / (work.tile_count * pairs->dim + 64), search_groups, &work);
  return PCOPS_OK;
}
