// Sparse convolution as an implicit GEMM.
//
// A thread owns a block of output rows, whose sums stay in its cache. Offset by offset it lists the
// block's pairs and multiplies their input rows, read where they lie, by that offset's weights.
//
// Variants: f32 f64 f16 bf16
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/sparse_conv/pairs.h"
#include "cpu/sparse_conv/tile.h"

enum {
  SUM_BYTES = 384 << 10,  // of a block
  BLOCK_PAIRS = 1 << 17,  // the most that a block can have, if it is more than one row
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
  // a block's pairs, where each offset's pairs end, and a run's prefetches.
  real *sums, *widened;
  row_pair* pairs;
  int32_t* ends;
  const char** prefetches;
} job;

PCOPS_INLINE real parameter(const void* data, pcops_dtype dtype, int64_t i) {
  return dtype == PCOPS_F32 ? ((const float*)data)[i] : widen(((const scalar*)data)[i]);
}

static void pack_weights(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* j = state;
  const pcops_sparse_conv_args a = *j->args;
  const weight_strides strides = strides_of_weight(&a);
  real* to = j->weights + begin * a.channels_in * j->width;
  for (int64_t k = begin; k < end; k++) {
    const int64_t matrix = a.adjoint && a.map.symmetric ? a.map.offsets - 1 - k : k;
    for (int64_t column = 0; column < j->width; column += PANEL) {
      const int64_t width = pcops_min(PANEL, j->width - column);
      const int64_t used = pcops_min(width, a.channels_out - column);
      for (int64_t in = 0; in < a.channels_in; in++, to += width) {
        const int64_t first = matrix * strides.offset + in * strides.in + column * strides.out;
        for (int64_t n = 0; n < width; n++) {
          const real w =
              n < used ? parameter(a.weight, a.weight_dtype, first + n * strides.out) : 0;
          to[n] = widen(narrow(w));
        }
      }
    }
  }
}

// One worker's view of its block.
typedef struct {
  int64_t first_row;
  real *sums, *spare, *widened;
  bool fresh;  // `sums` holds nothing yet
  const char** prefetches;
  const row_pair *queued, *last;
} block;

// Queues prefetches of the input rows of as many later pairs as a run has.
static prefetch_list queue_next_run(const job* j, block* b, int64_t count) {
  const int64_t depth = j->args->channels_in;
  prefetch_list prefetches = {b->prefetches, b->prefetches, 0};
  for (const row_pair* end = b->queued + pcops_min(count, b->last - b->queued); b->queued < end;) {
    queue_row(&prefetches, j->args->feats, b->queued++->in, depth);
  }
  const int64_t tiles = pcops_ceil_div(count, TILE_ROWS) * pcops_ceil_div(j->width, PANEL);
  spread_prefetches(&prefetches, tiles * depth);
  return prefetches;
}

static void multiply_run(const job* j, block* b, int64_t k, const row_pair* pairs, int64_t count) {
  const scalar* feats = j->args->feats;
  const int64_t depth = j->args->channels_in;
  const real* inputs[RUN];
  real* outputs[RUN];
  int64_t filled = 0;
  do {
    const scalar* row = feats + pairs[filled].in * depth;
    if (WIDENS) widen_row(b->widened + filled * depth, row, depth);
    inputs[filled] = WIDENS ? b->widened + filled * depth : (const real*)(const void*)row;
    outputs[filled] = b->sums + (pairs[filled].out - b->first_row) * j->width;
  } while (++filled < count);
  for (; filled % TILE_ROWS != 0; filled++) {
    inputs[filled] = inputs[0];
    outputs[filled] = b->spare;
  }
  prefetch_list prefetches = queue_next_run(j, b, count);
  tile t = {.depth = depth, .left_step = 1, .fresh = b->fresh};
  for (int64_t column = 0; column < j->width; column += PANEL) {
    t.right = j->weights + (k * j->width + column) * depth;
    for (int64_t p = 0; p < count; p += TILE_ROWS) {
      for (int m = 0; m < TILE_ROWS; m++) {
        t.left[m] = inputs[p + m];
        t.sums[m] = outputs[p + m] + column;
      }
      multiply_tile(&t, pcops_min(PANEL, j->width - column), &prefetches);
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

// The centre goes first: where every row reads it, its products start the sums.
static int64_t offset_in_turn(const pcops_neighbor_table* map, int64_t turn) {
  return turn == 0 ? map->offsets / 2 : turn - (turn <= map->offsets / 2);
}

static void convolve_block(void* state, int64_t begin, int64_t end, int worker) {
  const job* j = state;
  const pcops_sparse_conv_args* a = j->args;
  const pcops_neighbor_table* map = &a->map;
  row_pair* pairs = j->pairs + worker * map->offsets * j->block_rows;
  int32_t* ends = j->ends + worker * map->offsets;
  int64_t count = 0;
  for (int64_t turn = 0; turn < map->offsets; turn++) {
    count += list_pairs(map, offset_in_turn(map, turn), begin, end, pairs + count, j->fault);
    ends[turn] = (int32_t)count;
  }
  real* spare = j->sums + worker * (j->block_rows + 1) * j->width;
  const bool in_place = !WIDENS && j->width == a->channels_out;
  block b = {
      .first_row = begin,
      .sums = in_place ? (real*)a->out + begin * j->width : spare + j->width,
      .spare = spare,
      .widened = j->widened + (int64_t)worker * WIDENS * RUN * a->channels_in,
      .fresh = ends[0] == end - begin,
      .prefetches = j->prefetches + (int64_t)worker * RUN * prefetches_per_row(a->channels_in),
      .queued = pairs + pcops_min(count, RUN),
      .last = pairs + count};
  memset(spare, 0, j->width * sizeof(real));
  if (!b.fresh) memset(b.sums, 0, (end - begin) * j->width * sizeof(real));
  for (int64_t turn = 0, p = 0; turn < map->offsets; p = ends[turn++], b.fresh = false) {
    for (; p < ends[turn]; p += RUN) {
      multiply_run(j, &b, offset_in_turn(map, turn), pairs + p, pcops_min(RUN, ends[turn] - p));
    }
  }
  if (in_place && !a->bias && !a->residual && !a->relu) return;
  for (int64_t row = begin; row < end; row++) finish_row(j, b.sums + (row - begin) * j->width, row);
}

// Large blocks fill their tiles and reuse the weights, but every thread needs as many of them. In a
// wide layer, reading all the weights once more costs more than sums that outgrow the cache.
static int64_t rows_per_block(const job* j, int64_t threads) {
  const int64_t rows = j->args->map.rows_out, offsets = j->args->map.offsets;
  const int64_t cached =
      pcops_max(SUM_BYTES / (j->width * (int64_t)sizeof(real)), RUN + 16 * j->args->channels_in);
  const int64_t most = pcops_clamp(BLOCK_PAIRS / offsets, 1, cached);
  const int64_t least = pcops_ceil_div(LEAST_WORK / offsets, (j->args->channels_in + 1) * j->width);
  const int64_t blocks = pcops_round_up(pcops_ceil_div(rows, most), threads);
  return pcops_clamp(pcops_ceil_div(rows, blocks), least, pcops_min(most, rows));
}

pcops_status PCOPS_VARIANT(pcops_sparse_conv)(pcops_context* ctx, const pcops_sparse_conv_args* a) {
  job j = {.args = a, .fault = ctx->fault, .width = pcops_round_up(a->channels_out, LANES)};
  j.block_rows = pcops_chunk_size(rows_per_block(&j, ctx->threads));
  const int64_t workers = pcops_min(ctx->threads, pcops_ceil_div(a->map.rows_out, j.block_rows));
  const int64_t offsets = a->map.offsets, matrix = a->channels_in * j.width;
  const int64_t sums = workers * (j.block_rows + 1) * j.width;
  PCOPS_TRY_ALLOCATE(ctx, j.weights,
                     offsets * matrix + j.width + sums + workers * WIDENS * RUN * a->channels_in);
  j.bias = j.weights + offsets * matrix;
  j.sums = j.bias + j.width;
  j.widened = j.sums + sums;
  PCOPS_TRY_ALLOCATE(ctx, j.pairs, workers * offsets * j.block_rows);
  PCOPS_TRY_ALLOCATE(ctx, j.ends, workers * offsets);
  PCOPS_TRY_ALLOCATE(ctx, j.prefetches, workers * RUN * prefetches_per_row(a->channels_in));
  for (int64_t c = 0; c < a->channels_out; c++) {
    j.bias[c] = a->bias ? parameter(a->bias, a->bias_dtype, c) : 0;
  }
  pcops_parallel(ctx, offsets, (1 << 15) / (matrix + 1), pack_weights, &j);
  pcops_prefer_huge_pages(a->out, a->map.rows_out * a->channels_out * (int64_t)sizeof(scalar));
  pcops_parallel(ctx, a->map.rows_out, j.block_rows, convolve_block, &j);
  return PCOPS_OK;
}
