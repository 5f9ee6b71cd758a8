// Brute-force sampling, which measures every point against every sample.
//
// Variants: f32 f64
#include "cpu/sampling/sampling.h"

enum { VECTORS = 4, TILE = VECTORS * LANES, POLL_COORDINATES = 1 << 24 };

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

static void transpose(const sampled_cloud* cloud, real* nearest, real* tiles) {
  const int64_t dims = cloud->dims;
  for (int64_t i = 0; i < pcops_round_up(cloud->length, TILE); i++) {
    const real* row = cloud->points + pcops_min(i, cloud->length - 1) * dims;
    const bool available = i < cloud->length && !cloud->is_start[i] && all_finite(row, dims);
    nearest[i] = available ? INFINITY : UNAVAILABLE;
    real* column = tiles + i / TILE * dims * TILE + i % TILE;
    for (int64_t c = 0; c < dims; c++) column[c * TILE] = row[axis_at(c, dims)];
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

static void sample_cloud(const pcops_context* ctx, sampled_cloud cloud, real* nearest,
                         real* tiles) {
  transpose(&cloud, nearest, tiles);
  real top = UNAVAILABLE;
  for (int64_t i = 0; i < cloud.length && top < 0; i++) top = nearest[i];
  for (int64_t m = 0, work = 0; m < cloud.samples; m++) {
    if ((work += cloud.length * cloud.dims) > POLL_COORDINATES) {
      if (pcops_stopped(ctx)) return;
      work = 0;
    }
    if (m >= cloud.count) {
      if (top < 0) return;
      const int64_t next = first_equal(nearest, top);
      nearest[next] = UNAVAILABLE;
      cloud.out[m] = cloud.base + next;
    }
    const real* sample = sample_row(&cloud, m);
    top = cloud.dims == 3 ? lower(nearest, tiles, cloud.length, sample, 3)
                          : lower(nearest, tiles, cloud.length, sample, cloud.dims);
  }
}

static void sample_clouds(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const sampling_args* a = work->args;
  for (int64_t b = begin; b < end; b++) {
    const int64_t at = first_place(&work->space, b, worker);
    sample_cloud(work->ctx, open_cloud(a, b, work->ctx->fault, work->is_start + at),
                 work->nearest + at, work->tiles + at * a->dims);
  }
}

pcops_status PCOPS_VARIANT(pcops_sample_streamed)(pcops_context* ctx, const sampling_args* a) {
  job work = {.ctx = ctx, .args = a, .space = plan_workspace(a, ctx->threads, TILE)};
  PCOPS_TRY_ALLOCATE(ctx, work.nearest, work.space.places * (a->dims + 1));
  work.tiles = work.nearest + work.space.places;
  PCOPS_TRY_ALLOCATE(ctx, work.is_start, work.space.places);
  const int64_t usual = a->sample_ptr.data ? a->samples / a->batch + 1 : a->samples;
  pcops_parallel(ctx, a->batch, (1 << 16) / ((a->n + 1) * usual), sample_clouds, &work);
  return PCOPS_OK;
}
