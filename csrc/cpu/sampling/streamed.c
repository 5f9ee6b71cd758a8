// Brute-force sampling, which measures every point against every sample.
//
// Variants: f32 f64
#include "cpu/base/parallel.h"
#include "cpu/sampling/sampling.h"

enum { VECTORS = 4, TILE = VECTORS * LANES };

typedef struct {
  const sampling_args* args;
  pcops_fault_flag fault;
  int64_t room;    // n, in whole tiles
  real* values;    // for each worker: (room) distances, then (room / TILE, dims, TILE) coordinates
  bool* is_start;  // (workers, n)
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

static void sample_cloud(sampled_cloud cloud, real* nearest, real* tiles) {
  transpose(&cloud, nearest, tiles);
  real top = UNAVAILABLE;
  for (int64_t i = 0; i < cloud.length && top < 0; i++) top = nearest[i];
  for (int64_t m = 0; m < cloud.samples; m++) {
    if (m >= cloud.count) {
      if (top < 0) return;
      cloud.out[m] = first_equal(nearest, top);
      nearest[cloud.out[m]] = UNAVAILABLE;
    }
    const real* sample = cloud.points + cloud.out[m] * cloud.dims;
    top = cloud.dims == 3 ? lower(nearest, tiles, cloud.length, sample, 3)
                          : lower(nearest, tiles, cloud.length, sample, cloud.dims);
  }
}

static void sample_clouds(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const sampling_args* a = work->args;
  real* nearest = work->values + worker * work->room * (a->dims + 1);
  for (int64_t b = begin; b < end; b++) {
    sample_cloud(open_cloud(a, b, work->fault, work->is_start + worker * a->n), nearest,
                 nearest + work->room);
  }
}

pcops_status PCOPS_VARIANT(pcops_sample_streamed)(pcops_context* ctx, const sampling_args* a) {
  job work = {.args = a, .fault = ctx->fault, .room = pcops_round_up(a->n, TILE)};
  const int64_t workers = pcops_min(ctx->threads, a->batch);
  PCOPS_TRY_ALLOCATE(ctx, work.values, workers * work.room * (a->dims + 1));
  PCOPS_TRY_ALLOCATE(ctx, work.is_start, workers * a->n);
  pcops_parallel(ctx, a->batch, (1 << 16) / ((a->n + 1) * a->samples), sample_clouds, &work);
  return PCOPS_OK;
}
