// Convolution in narrow groups, and its weight gradient. A vector holds adjacent output channels.
//
// Variants: f32 f64 f16 bf16
#include "common/sparse_conv/table.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "pcops/grouped_conv.h"

enum {
  CHUNK_WORK = 1 << 18,  // multiplications, were every neighbour there
  SEGMENTS = 256,        // of the weight gradient, over all offsets
  LEAST_ROWS = 2048,     // of a segment
  BATCH = 32,            // pairs whose products are added in registers
  STRIP = 4,             // vectors whose sums are independent chains
};

typedef struct {
  pcops_grouped_layer layer;
  pcops_fault_flag fault;
  int64_t channels;  // of the output
  int32_t* sources;  // each output channel's first input channel
  const void* args;
  int32_t* pairs;  // for each worker, a row's offsets and input rows
  int64_t parts;   // segments of one offset
  real* sums;      // (parts, offsets, width_in, channels)
} job;

static pcops_status job_for(pcops_context* ctx, const pcops_grouped_layer* layer, const void* args,
                            job* j) {
  *j = (job){.layer = *layer,
             .fault = ctx->fault,
             .channels = layer->groups * layer->width_out,
             .args = args};
  PCOPS_TRY_ALLOCATE(ctx, j->sources, j->channels);
  for (int64_t c = 0; c < j->channels; c++)
    j->sources[c] = (int32_t)(c / layer->width_out * layer->width_in);
  return PCOPS_OK;
}

PCOPS_INLINE const scalar* input_row(const job* j, int64_t row) {
  return (const scalar*)j->layer.feats + row * j->layer.groups * j->layer.width_in;
}

// The inputs of a vector of output channels, from `row` on within each group.
PCOPS_INLINE vreal inputs_of(const job* j, const scalar* row, int64_t c) {
  if (j->layer.width_in == 1 && j->layer.width_out == 1) return vwiden(row + c);
  scalar lanes[LANES];
  FOR_LANES(i) lanes[i] = row[j->sources[c + i]];
  return vwiden(lanes);
}

// `vectors` is a constant, up to STRIP.
PCOPS_INLINE void convolve_strip(const job* j, const int32_t* pairs, int64_t count, int64_t o,
                                 int64_t first, int vectors) {
  const pcops_grouped_conv_args* a = j->args;
  vreal sums[STRIP] = {{0}};
  for (const int32_t* pair = pairs; pair < pairs + 2 * count; pair += 2) {
    for (int64_t i = 0; i < j->layer.width_in; i++) {
      const real* weight = (const real*)a->weight + (pair[0] * j->layer.width_in + i) * j->channels;
      for (int64_t v = 0, c = first; v < vectors; v++, c += LANES) {
        sums[v] = vmuladd(inputs_of(j, input_row(j, pair[1]) + i, c), vload(weight + c), sums[v]);
      }
    }
  }
  for (int64_t v = 0, c = first; v < vectors; v++, c += LANES) {
    if (a->bias) sums[v] += vload((const real*)a->bias + c);
    if (a->residual) sums[v] += vwiden((const scalar*)a->residual + o * j->channels + c);
    vnarrow((scalar*)a->out + o * j->channels + c, vmax(vsplat(a->relu ? 0 : -INFINITY), sums[v]));
  }
}

static void convolve_channel(const job* j, const int32_t* pairs, int64_t count, int64_t o,
                             int64_t c) {
  const pcops_grouped_conv_args* a = j->args;
  real sum = 0;
  for (const int32_t* pair = pairs; pair < pairs + 2 * count; pair += 2) {
    const scalar* inputs = input_row(j, pair[1]) + j->sources[c];
    const real* weight = (const real*)a->weight + pair[0] * j->layer.width_in * j->channels + c;
    for (int64_t i = 0; i < j->layer.width_in; i++)
      sum += widen(inputs[i]) * weight[i * j->channels];
  }
  if (a->bias) sum += ((const real*)a->bias)[c];
  if (a->residual) sum += widen(((const scalar*)a->residual)[o * j->channels + c]);
  ((scalar*)a->out)[o * j->channels + c] = narrow(a->relu && sum < 0 ? 0 : sum);
}

static void convolve_rows(void* state, int64_t begin, int64_t end, int worker) {
  const job j = *(const job*)state;
  int32_t* pairs = j.pairs + (2 * j.layer.map.offsets + 16) * worker;
  for (int64_t o = begin; o < end; o++) {
    int64_t count = 0, c = 0;
    for (int32_t k = 0; k < j.layer.map.offsets; k++) {
      pairs[2 * count] = k;
      pairs[2 * count + 1] = sparse_neighbor(&j.layer.map, k, o, j.fault);
      count += pairs[2 * count + 1] >= 0;
    }
    for (const int strip = STRIP * LANES; c + strip <= j.channels; c += strip)
      convolve_strip(&j, pairs, count, o, c, STRIP);
    for (; c + LANES <= j.channels; c += LANES) convolve_strip(&j, pairs, count, o, c, 1);
    for (; c < j.channels; c++) convolve_channel(&j, pairs, count, o, c);
  }
}

pcops_status PCOPS_VARIANT(pcops_grouped_conv)(pcops_context* ctx,
                                               const pcops_grouped_conv_args* a) {
  job j;
  PCOPS_TRY(job_for(ctx, &a->layer, a, &j));
  const pcops_neighbor_table* map = &a->layer.map;
  PCOPS_TRY_ALLOCATE(ctx, j.pairs, (2 * map->offsets + 16) * ctx->threads);
  const int64_t grain = CHUNK_WORK / (map->offsets * a->layer.width_in * j.channels) + 1;
  pcops_parallel(ctx, map->rows_out, grain, convolve_rows, &j);
  return PCOPS_OK;
}

static void add_batch(const job* j, const scalar* const* inputs, const scalar* const* grads,
                      int count, real* sums) {
  for (int64_t i = 0; i < j->layer.width_in; i++, sums += j->channels) {
    int64_t c = 0;
    for (; c + LANES <= j->channels; c += LANES) {
      vreal sum = {0};
      for (int p = 0; p < count; p++)
        sum = vmuladd(inputs_of(j, inputs[p] + i, c), vwiden(grads[p] + c), sum);
      vstore(sums + c, vload(sums + c) + sum);
    }
    for (; c < j->channels; c++) {
      real sum = 0;
      for (int p = 0; p < count; p++)
        sum += widen(inputs[p][j->sources[c] + i]) * widen(grads[p][c]);
      sums[c] += sum;
    }
  }
}

// The cuts depend on the sizes alone, so the result does not depend on the threads.
static void sum_segments(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job j = *(const job*)state;
  const pcops_neighbor_table* map = &j.layer.map;
  const scalar* grad_out = ((const pcops_grouped_weight_grad_args*)j.args)->grad_out;
  const int64_t matrix = j.layer.width_in * j.channels;
  for (int64_t s = begin; s < end; s++) {
    const int64_t part = s / map->offsets, last = map->rows_out * (part + 1) / j.parts;
    memset(j.sums + s * matrix, 0, matrix * sizeof(real));
    for (int64_t o = map->rows_out * part / j.parts; o < last;) {
      const scalar *inputs[BATCH], *grads[BATCH];
      int count = 0;
      for (; o < last && count < BATCH; o++) {
        const int32_t row = sparse_neighbor(map, s % map->offsets, o, j.fault);
        if (row < 0) continue;
        inputs[count] = input_row(&j, row);
        grads[count++] = grad_out + o * j.channels;
      }
      add_batch(&j, inputs, grads, count, j.sums + s * matrix);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_grouped_weight_grad)(pcops_context* ctx,
                                                      const pcops_grouped_weight_grad_args* a) {
  job j;
  PCOPS_TRY(job_for(ctx, &a->layer, a, &j));
  const pcops_neighbor_table* map = &a->layer.map;
  const int64_t size = map->offsets * a->layer.width_in * j.channels;
  j.parts = pcops_min(map->rows_out / LEAST_ROWS, SEGMENTS / map->offsets) + 1;
  PCOPS_TRY_ALLOCATE(ctx, j.sums, j.parts * size);
  pcops_parallel(ctx, j.parts * map->offsets, 1, sum_segments, &j);
  real* grad = memcpy(a->grad_weight, j.sums, size * sizeof(real));
  for (int64_t part = 1; part < j.parts; part++) {
    for (int64_t at = 0; at < size; at++) grad[at] += j.sums[part * size + at];
  }
  return PCOPS_OK;
}
