// The weight gradient, as a split-K GEMM for each offset.
//
// Each offset's rows are cut into segments of about equal work. A thread sums a segment into a
// matrix of its own, and those are added in order. The cuts depend on the table alone, so the
// result does not depend on the threads.
//
// Variants: f32 f64 f16 bf16
#include "cpu/base/parallel.h"
#include "cpu/sparse_conv/pairs.h"
#include "cpu/sparse_conv/tile.h"

enum {
  SEGMENTS = 64,       // at most this many besides one for each offset
  LEAST_PAIRS = 2048,  // that are worth a segment's matrix
  LISTED_ROWS = 4096,
  RUN = 96,  // pairs whose rows are copied side by side, and multiplied in one pass
};

typedef struct {
  int64_t offset, begin, end;
} segment;

typedef struct {
  const pcops_sparse_weight_grad_args* args;
  pcops_fault_flag fault;
  int64_t height, width;  // channels_in in whole tiles, and channels_out in whole vectors
  int64_t pitch;          // of the copied input rows: an odd number of cache lines
  int64_t* firsts;        // each offset's number of pairs, and then its first segment
  segment* segments;
  real* sums;    // (segments, height, width)
  real* copies;  // for each worker, (RUN, pitch) inputs and each panel's (RUN, its width) gradients
  const char** prefetches;  // for each worker, a run's
} job;

static int64_t prefetches_per_run(const pcops_sparse_weight_grad_args* a) {
  return RUN * (prefetches_per_row(a->channels_in) + prefetches_per_row(a->channels_out));
}

static void count_pairs(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const pcops_neighbor_table map = j->args->map;
  for (int64_t k = begin; k < end; k++) {
    int32_t count = 0;
    for (int64_t o = 0; o < map.rows_out; o++) count += map.table[k * map.rows_out + o] != -1;
    j->firsts[k] = count;
  }
}

// Returns the number of segments.
static int64_t cut_segments(const job* j) {
  const pcops_neighbor_table* map = &j->args->map;
  int64_t pairs = 0, count = 0;
  for (int64_t k = 0; k < map->offsets; k++) pairs += j->firsts[k];
  const int64_t portion = pcops_max(pcops_ceil_div(pairs, SEGMENTS), LEAST_PAIRS);
  for (int64_t k = 0; k < map->offsets; k++) {
    const int64_t parts = pcops_ceil_div(j->firsts[k], portion);
    j->firsts[k] = count;
    for (int64_t i = 0; i < parts; i++) {
      j->segments[count++] =
          (segment){k, map->rows_out * i / parts, map->rows_out * (i + 1) / parts};
    }
  }
  j->firsts[map->offsets] = count;
  return count;
}

// Adds the first `count` of `listed` pairs to `sums`, and prefetches the next run's rows meanwhile.
static void add_run(const job* j, const row_pair* pairs, int64_t count, int64_t listed,
                    real* inputs, const char** room, real* sums) {
  const pcops_sparse_weight_grad_args* a = j->args;
  const scalar *feats = a->feats, *grad_out = a->grad_out;
  real* grads = inputs + RUN * j->pitch;
  for (int64_t p = 0; p < count; p++) {
    widen_row(inputs + p * j->pitch, feats + pairs[p].in * a->channels_in, a->channels_in);
    for (int64_t column = 0; column < j->width; column += PANEL) {
      widen_row(grads + column * RUN + p * pcops_min(PANEL, j->width - column),
                grad_out + pairs[p].out * a->channels_out + column,
                pcops_min(PANEL, a->channels_out - column));
    }
  }
  prefetch_list prefetches = {room, room, 0};
  for (int64_t p = count; p < pcops_min(count + RUN, listed); p++) {
    queue_row(&prefetches, feats, pairs[p].in, a->channels_in);
    queue_row(&prefetches, grad_out, pairs[p].out, a->channels_out);
  }
  spread_prefetches(&prefetches, j->height / TILE_ROWS * pcops_ceil_div(j->width, PANEL) * count);
  for (int64_t column = 0; column < j->width; column += PANEL) {
    tile t = {.right = grads + column * RUN, .depth = count, .left_step = j->pitch};
    for (int64_t row = 0; row < j->height; row += TILE_ROWS) {
      for (int m = 0; m < TILE_ROWS; m++) {
        t.left[m] = inputs + row + m;
        t.sums[m] = sums + (row + m) * j->width + column;
      }
      multiply_tile(&t, pcops_min(PANEL, j->width - column), &prefetches);
    }
  }
}

static void sum_segments(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const int64_t copied = RUN * (j->pitch + j->width);
  real* copies = j->copies + worker * copied;
  memset(copies, 0, copied * sizeof(real));  // tiles read the padding
  const char** prefetches = j->prefetches + worker * prefetches_per_run(j->args);
  row_pair pairs[LISTED_ROWS + 2 * RUN] = {{0, 0}};
  for (int64_t s = begin; s < end; s++) {
    const segment part = j->segments[s];
    real* sums = j->sums + s * j->height * j->width;
    memset(sums, 0, j->height * j->width * sizeof(real));
    int64_t listed = 0;
    for (int64_t row = part.begin; row < part.end; row += LISTED_ROWS) {
      const int64_t last = pcops_min(row + LISTED_ROWS, part.end);
      listed += list_pairs(&j->args->map, part.offset, row, last, pairs + listed, j->fault);
      // Until the end, a whole run stays listed behind the one that is added.
      const int64_t kept = last == part.end ? 0 : 2 * RUN;
      int64_t p = 0;
      for (; listed - p > kept; p += RUN) {
        add_run(j, pairs + p, pcops_min(RUN, listed - p), listed - p, copies, prefetches, sums);
      }
      listed = pcops_max(listed - p, 0);
      if (listed > 0) memmove(pairs, pairs + p, listed * sizeof *pairs);
    }
  }
}

// Over the rows of the gradient, of all offsets.
static void add_segments(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const pcops_sparse_weight_grad_args a = *j->args;
  const int64_t width = j->width;
  const weight_strides strides =
      layer_strides(a.map.offsets, a.channels_in, a.channels_out, a.outputs_first);
  real* sum = j->copies + (int64_t)worker * RUN * (j->pitch + width);
  for (int64_t row = begin; row < end; row++) {
    const int64_t k = row / a.channels_in;
    memset(sum, 0, width * sizeof(real));
    for (int64_t s = j->firsts[k]; s < j->firsts[k + 1]; s++) {
      const real* part = j->sums + (s * j->height + row % a.channels_in) * width;
      for (int64_t c = 0; c < width; c += LANES) vstore(sum + c, vload(sum + c) + vload(part + c));
    }
    const int64_t first = k * strides.offset + row % a.channels_in * strides.in;
    if (a.weight_dtype == a.dtype) {
      scalar* out = (scalar*)a.grad_weight + first;
      for (int64_t c = 0; c < a.channels_out; c++) out[c * strides.out] = narrow(sum[c]);
    } else {
      real* out = (real*)a.grad_weight + first;
      for (int64_t c = 0; c < a.channels_out; c++) out[c * strides.out] = sum[c];
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_sparse_weight_grad)(pcops_context* ctx,
                                                     const pcops_sparse_weight_grad_args* a) {
  const int64_t offsets = a->map.offsets, line = CACHE_LINE / sizeof(real);
  job j = {.args = a,
           .fault = ctx->fault,
           .height = pcops_round_up(a->channels_in, TILE_ROWS),
           .width = pcops_round_up(a->channels_out, LANES)};
  j.pitch = (pcops_ceil_div(j.height, line) | 1) * line;
  PCOPS_TRY_ALLOCATE(ctx, j.firsts, offsets + 1);
  PCOPS_TRY_ALLOCATE(ctx, j.segments, offsets + SEGMENTS);
  pcops_parallel(ctx, offsets, (1 << 17) / (a->map.rows_out + 1), count_pairs, &j);
  const int64_t segments = cut_segments(&j);
  PCOPS_TRY_ALLOCATE(ctx, j.sums, segments * j.height * j.width);
  PCOPS_TRY_ALLOCATE(ctx, j.copies, (int64_t)ctx->threads * RUN * (j.pitch + j.width));
  PCOPS_TRY_ALLOCATE(ctx, j.prefetches, ctx->threads * prefetches_per_run(a));
  pcops_parallel(ctx, segments, 1, sum_segments, &j);
  pcops_parallel(ctx, offsets * a->channels_in, (1 << 15) / j.width, add_segments, &j);
  return PCOPS_OK;
}
