// A thread owns a block of output rows, whose sums stay in its cache. Offset by offset it lists the
// block's pairs and multiplies their input rows, read where they lie, by that offset's weights.
// Variants: f32 f64 f16 bf16
#include "cpu/parallel.h"
#include "cpu/sparse_tile.h"

enum {
  SUM_BYTES = 384 << 10,  // of a block
  BLOCK_PAIRS = 1 << 16,  // the most that a block can have, if it is more than one row
  RUN = 8 * TILE_ROWS,    // pairs that share one pass over a panel of weights
  LEAST_WORK = 1 << 19,   // multiplications that are worth a thread, were every neighbour there
  WIDENS = sizeof(scalar) != sizeof(real),
};

typedef struct {
  const pcops_sparse_conv_args* args;
  pcops_fault_flag fault;
  int64_t width;  // channels_out in whole vectors
  int64_t block_rows;
  real* weights;  // for each offset and each panel of columns, (channels_in, the panel's width)
  real* bias;     // (width)
  // Each worker's share of these holds a block's sums and a spare row, a widened run of input rows,
  // a block's pairs, and where each offset's pairs end.
  real *sums, *widened;
  row_pair* pairs;
  int32_t* ends;
} job;

PCOPS_INLINE real parameter(const void* data, pcops_dtype dtype, int64_t i) {
  return dtype == PCOPS_F32 ? ((const float*)data)[i] : widen(((const scalar*)data)[i]);
}

static void pack_weights(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const pcops_sparse_conv_args a = *j->args;
  const int64_t in_step = a.adjoint ? 1 : a.channels_out, out_step = a.adjoint ? a.channels_in : 1;
  real* to = j->weights + begin * a.channels_in * j->width;
  for (int64_t k = begin; k < end; k++) {
    const int64_t matrix = a.adjoint && a.map.symmetric ? a.map.offsets - 1 - k : k;
    for (int64_t column = 0; column < j->width; column += PANEL) {
      const int64_t width = pcops_min(PANEL, j->width - column);
      const int64_t used = pcops_min(width, a.channels_out - column);
      for (int64_t in = 0; in < a.channels_in; in++, to += width) {
        const int64_t first =
            matrix * a.channels_in * a.channels_out + in * in_step + column * out_step;
        for (int64_t n = 0; n < width; n++) {
          const real w = n < used ? parameter(a.weight, a.weight_dtype, first + n * out_step) : 0;
          to[n] = widen(narrow(w));
        }
      }
    }
  }
}

// One worker's view of its block.
typedef struct {
  int64_t first_row;
  real *sums, *widened;
  const row_pair *prefetched, *last;
} block;

static void multiply_run(const job* j, block* b, int64_t k, const row_pair* pairs, int64_t count) {
  const scalar* feats = j->args->feats;
  const int64_t depth = j->args->channels_in;
  const real* inputs[RUN];
  real* outputs[RUN];
  for (int64_t p = 0; p < count; p++) {
    const scalar* row = feats + pairs[p].in * depth;
    if (WIDENS) widen_row(b->widened + p * depth, row, depth);
    inputs[p] = WIDENS ? b->widened + p * depth : (const real*)(const void*)row;
    outputs[p] = b->sums + (pairs[p].out - b->first_row) * j->width;
  }
  for (int64_t p = count; p % TILE_ROWS != 0; p++) {
    inputs[p] = inputs[0];
    outputs[p] = b->sums + j->block_rows * j->width;
  }
  // The next run's rows are asked for a few to a tile, so that they arrive behind the arithmetic.
  const row_pair* wanted = pairs + pcops_min(count + RUN, b->last - pairs);
  const int64_t share = pcops_ceil_div(TILE_ROWS, pcops_ceil_div(j->width, PANEL));
  for (int64_t column = 0; column < j->width; column += PANEL) {
    tile t = {
        .right = j->weights + (k * j->width + column) * depth, .depth = depth, .left_step = 1};
    for (int64_t p = 0; p < count; p += TILE_ROWS) {
      for (int64_t i = 0; i < share && b->prefetched < wanted; i++) {
        prefetch_row(feats, b->prefetched++->in, depth);
      }
      for (int m = 0; m < TILE_ROWS; m++) {
        t.left[m] = inputs[p + m];
        t.sums[m] = outputs[p + m] + column;
      }
      multiply_tile(&t, pcops_min(PANEL, j->width - column));
    }
  }
}

static void finish_row(const job* j, const real* sums, int64_t row) {
  const pcops_sparse_conv_args* a = j->args;
  const int64_t channels = a->channels_out;
  const scalar* residual = a->residual ? (const scalar*)a->residual + row * channels : NULL;
  scalar* out = (scalar*)a->out + row * channels;
  const real least = a->relu ? 0 : -INFINITY;
  int64_t c = 0;
  for (; c + LANES <= channels; c += LANES) {
    vreal sum = vload(sums + c) + vload(j->bias + c);
    if (residual) sum += vwiden(residual + c);
    vnarrow(out + c, vmax(vsplat(least), sum));
  }
  for (; c < channels; c++) {
    real sum = sums[c] + j->bias[c];
    if (residual) sum += widen(residual[c]);
    out[c] = narrow(least > sum ? least : sum);
  }
}

static void convolve_block(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const pcops_neighbor_table* map = &j->args->map;
  row_pair* pairs = j->pairs + worker * map->offsets * j->block_rows;
  int32_t* ends = j->ends + worker * map->offsets;
  int64_t count = 0;
  for (int64_t k = 0; k < map->offsets; k++) {
    count += list_pairs(map, k, begin, end, pairs + count, j->fault);
    ends[k] = (int32_t)count;
  }
  block b = {begin, j->sums + worker * (j->block_rows + 1) * j->width,
             j->widened + (int64_t)worker * WIDENS * RUN * j->args->channels_in, pairs,
             pairs + count};
  memset(b.sums, 0, (j->block_rows + 1) * j->width * sizeof(real));
  for (int64_t k = 0, p = 0; k < map->offsets; p = ends[k++]) {
    for (; p < ends[k]; p += RUN) multiply_run(j, &b, k, pairs + p, pcops_min(RUN, ends[k] - p));
  }
  for (int64_t row = begin; row < end; row++) finish_row(j, b.sums + (row - begin) * j->width, row);
}

// Large blocks fill their tiles and reuse the weights, but every thread needs as many of them.
static int64_t rows_per_block(const job* j, int64_t threads) {
  const int64_t rows = j->args->map.rows_out, offsets = j->args->map.offsets;
  const int64_t cached = pcops_max(SUM_BYTES / (j->width * (int64_t)sizeof(real)), RUN);
  const int64_t most = pcops_clamp(BLOCK_PAIRS / offsets, 1, cached);
  const int64_t least = pcops_ceil_div(LEAST_WORK / offsets, (j->args->channels_in + 1) * j->width);
  const int64_t blocks = pcops_round_up(pcops_ceil_div(rows, most), threads);
  return pcops_clamp(pcops_ceil_div(rows, blocks), least, pcops_min(most, rows));
}

pcops_status PCOPS_VARIANT(pcops_sparse_conv)(pcops_context* ctx, const pcops_sparse_conv_args* a) {
  job j = {.args = a, .fault = ctx->fault, .width = pcops_round_up(a->channels_out, LANES)};
  j.block_rows = rows_per_block(&j, ctx->threads);
  const int64_t workers = pcops_min(ctx->threads, pcops_ceil_div(a->map.rows_out, j.block_rows));
  const int64_t offsets = a->map.offsets, matrix = a->channels_in * j.width;
  const int64_t sums = workers * (j.block_rows + 1) * j.width;
  PCOPS_SCRATCH(ctx, j.weights,
                offsets * matrix + j.width + sums + workers * WIDENS * RUN * a->channels_in);
  j.bias = j.weights + offsets * matrix;
  j.sums = j.bias + j.width;
  j.widened = j.sums + sums;
  PCOPS_SCRATCH(ctx, j.pairs, workers * offsets * j.block_rows);
  PCOPS_SCRATCH(ctx, j.ends, workers * offsets);
  for (int64_t c = 0; c < a->channels_out; c++) {
    j.bias[c] = a->bias ? parameter(a->bias, a->bias_dtype, c) : 0;
  }
  pcops_parallel(ctx, offsets, (1 << 15) / (matrix + 1), pack_weights, &j);
  pcops_parallel(ctx, a->map.rows_out, j.block_rows, convolve_block, &j);
  return PCOPS_OK;
}
