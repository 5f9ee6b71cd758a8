// Brute-force sampling, which measures every point against every sample.
//
// Variants: f32 f64
#include "cpu/sampling/sampling.h"

enum {
  VECTORS = 4,
  TILE = VECTORS * LANES,
  POLL_COORDINATES = 1 << 24,
  // Threads that share a cloud meet for every sample, which is repaid by a run of this many.
  RUN_COORDINATES = 1 << 16,
  MOST_RUNS = 64,
};

typedef struct {
  const pcops_context* ctx;
  const sampling_args* args;
  workspace space;
  real* nearest;  // (places)
  real* tiles;    // (places / TILE, dims, TILE)
  bool* is_start;
} job;

// The axis that the distance sums at step `c`.
PCOPS_INLINE int64_t axis_at(int64_t c, int64_t dims) { return dims == 3 && c < 2 ? 1 - c : c; }

// A cloud in runs of whole tiles, one for each thread that works on it.
typedef struct {
  sampled_cloud cloud;
  real *nearest, *tiles;
  int64_t runs, run;     // how many, and the points in each
  const real* sample;    // the one to measure against
  real tops[MOST_RUNS];  // the largest distance in each run
} stream;

static void transpose_runs(int64_t begin, int64_t end, void* state) {
  stream* s = state;
  const sampled_cloud cloud = s->cloud;
  const int64_t dims = cloud.dims, room = pcops_round_up(cloud.length, TILE);
  for (int64_t r = begin; r < end; r++) {
    bool any = false;
    for (int64_t i = r * s->run; i < pcops_min((r + 1) * s->run, room); i++) {
      const real* row = cloud.points + pcops_min(i, cloud.length - 1) * dims;
      const bool available = i < cloud.length && !cloud.is_start[i] && all_finite(row, dims);
      any |= available;
      s->nearest[i] = available ? INFINITY : UNAVAILABLE;
      real* column = s->tiles + i / TILE * dims * TILE + i % TILE;
      for (int64_t c = 0; c < dims; c++) column[c * TILE] = row[axis_at(c, dims)];
    }
    s->tops[r] = any ? INFINITY : UNAVAILABLE;
  }
}

// Returns the largest distance that is left.
PCOPS_INLINE real lower(real* restrict nearest, const real* tiles, int64_t length,
                        const real* sample, int64_t dims) {
  vreal tops[VECTORS];
  for (int v = 0; v < VECTORS; v++) tops[v] = vsplat(UNAVAILABLE);
  for (int64_t i = 0; i < length; i += TILE) {
    vreal sums[VECTORS] = {0};
    for (int64_t c = 0; c < dims; c++) {
      for (int64_t v = 0; v < VECTORS; v++) {
        const vreal delta =
            vload(tiles + i * dims + c * TILE + v * LANES) - sample[axis_at(c, dims)];
        sums[v] = c == 0 ? delta * delta : vfma(delta, delta, sums[v]);
      }
    }
    for (int64_t v = 0; v < VECTORS; v++) {
      const vreal lowered = vmin(sums[v], vload(nearest + i + v * LANES));
      vstore(nearest + i + v * LANES, lowered);
      tops[v] = vmax(tops[v], lowered);
    }
  }
  for (int v = 1; v < VECTORS; v++) tops[0] = vmax(tops[0], tops[v]);
  return vhighest(tops[0]);
}

static void lower_runs(int64_t begin, int64_t end, void* state) {
  stream* s = state;
  const int64_t dims = s->cloud.dims;
  for (int64_t r = begin; r < end; r++) {
    const int64_t first = pcops_min(r * s->run, s->cloud.length);
    const int64_t length = pcops_min(s->run, s->cloud.length - first);
    s->tops[r] = dims == 3
                     ? lower(s->nearest + first, s->tiles + first * 3, length, s->sample, 3)
                     : lower(s->nearest + first, s->tiles + first * dims, length, s->sample, dims);
  }
}

// `value` must be there.
static int64_t first_equal(const real* values, real value) {
  for (int64_t i = 0;; i += TILE) {
    uint64_t equal = 0;
    for (int64_t v = 0; v < VECTORS; v++) {
      equal |= (uint64_t)vbits(veq(vload(values + i + v * LANES), vsplat(value))) << v * LANES;
    }
    if (equal) return i + __builtin_ctzll(equal);
  }
}

PCOPS_INLINE void for_runs(const pcops_context* ctx, pcops_task task, stream* s) {
  if (s->runs > 1) {
    ctx->parallel_for(s->runs, task, s);
  } else {
    task(0, 1, s);
  }
}

// Only the calling thread may ask for more than one run.
static void sample_cloud(const job* work, int64_t b, int worker, int64_t runs) {
  const pcops_context* ctx = work->ctx;
  const int64_t at = first_place(&work->space, b, worker);
  const sampled_cloud cloud = open_cloud(work->args, b, ctx->fault, work->is_start + at);
  stream s = {.cloud = cloud,
              .nearest = work->nearest + at,
              .tiles = work->tiles + at * cloud.dims,
              .runs = runs,
              .run = pcops_round_up(pcops_ceil_div(cloud.length, runs), TILE)};
  for_runs(ctx, transpose_runs, &s);
  for (int64_t m = 0, unpolled = 0; m < cloud.samples; m++) {
    if (m >= cloud.count) {
      int64_t best = 0;
      for (int64_t r = 1; r < runs; r++) best = s.tops[r] > s.tops[best] ? r : best;
      if (s.tops[best] < 0) return;
      const int64_t next = best * s.run + first_equal(s.nearest + best * s.run, s.tops[best]);
      s.nearest[next] = UNAVAILABLE;
      cloud.out[m] = cloud.base + next;
    }
    unpolled += cloud.length * cloud.dims;
    if (unpolled > POLL_COORDINATES) {
      if (pcops_stopped(ctx)) return;
      unpolled = 0;
    }
    s.sample = sample_row(&cloud, m);
    if (m + 1 < cloud.samples) for_runs(ctx, lower_runs, &s);
  }
}

// Clouds that threads share take turns, so sharing must make one at least twice as fast as its
// part of the batch.
static int64_t runs_for(const job* work, int64_t b) {
  const sampling_args* a = work->args;
  const int64_t n = cloud_rows(&work->space.clouds, b);
  const int64_t most = pcops_min(work->ctx->threads, MOST_RUNS);
  const int64_t runs = pcops_min(n * a->dims / pcops_chunk_size(RUN_COORDINATES), most);
  return runs > 1 && runs * n >= 2 * clouds_rows(&work->space.clouds, a->batch) ? runs : 1;
}

static void sample_clouds(void* state, int64_t begin, int64_t end, int worker) {
  for (int64_t b = begin; b < end; b++) {
    if (runs_for(state, b) == 1) sample_cloud(state, b, worker, 1);
  }
}

pcops_status PCOPS_VARIANT(pcops_sample_streamed)(pcops_context* ctx, const sampling_args* a) {
  job work = {.ctx = ctx, .args = a, .space = plan_workspace(a, ctx->threads, TILE)};
  PCOPS_TRY_ALLOCATE(ctx, work.nearest, work.space.places * (a->dims + 1));
  work.tiles = work.nearest + work.space.places;
  PCOPS_TRY_ALLOCATE(ctx, work.is_start, work.space.places);
  for (int64_t b = 0; b < a->batch; b++) {
    const int64_t runs = runs_for(&work, b);
    if (runs == 1) continue;
    pcops_note_kernel(CPU_LOOP_THREADS);
    sample_cloud(&work, b, 0, runs);
  }
  const int64_t usual = a->sample_ptr.data ? a->samples / a->batch + 1 : a->samples;
  pcops_parallel(ctx, a->batch, (1 << 16) / ((a->n + 1) * usual), sample_clouds, &work);
  return PCOPS_OK;
}
