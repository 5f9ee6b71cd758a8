// What the gather loops share: how a call is cut into tasks.
//
// Where points are read many times, LANES channels are first transposed into a table with one
// vector for each point. Otherwise each channel is a scalar loop. Both forms add the same products
// in the same order, so the choice between them never shows in a result.
#ifndef PCOPS_CPU_GATHER_GATHER_H
#define PCOPS_CPU_GATHER_GATHER_H

#include "cpu/base/parallel.h"
#include "cpu/gather/channel_lanes.h"
#include "cpu/gather/choose.h"
#include "cpu/gather/indices.h"

enum { CHUNK_ELEMENTS = 1 << 15, RUN = 64 };

typedef struct {
  const pcops_gather_args* a;
  const int32_t* idx;
  const int32_t* ahead;   // for each entry, the point to prefetch while it is read
  int64_t rows_ahead;     // and how many rows further on: 0 or 1
  int64_t width, blocks;  // a task has up to `width` channels; a cloud has `blocks` of those
  int64_t span, spans;    // and up to `span` columns
  vreal* tables;          // for each worker, a vector for index -1 and one for each point
  real* sums;             // for each worker, one row
} plan;

// One task's share of the arrays. Only `row`, the first of its rows in the whole batch, is
// absolute.
typedef struct {
  int64_t row, channels, first, end;
  const int32_t *idx, *ahead;
  const real* weight;
} task;

static inline task task_at(const plan* p, int64_t number) {
  const pcops_gather_args* a = p->a;
  const int64_t first = number % p->spans * p->span, block = number / p->spans;
  const int64_t b = block / p->blocks, channel = block % p->blocks * p->width;
  const int64_t entry = b * a->columns * a->neighbors;
  return (task){.row = b * a->channels + channel,
                .channels = pcops_min(p->width, a->channels - channel),
                .first = first,
                .end = pcops_min(first + p->span, a->columns),
                .idx = p->idx + entry,
                .ahead = p->ahead + entry,
                .weight = a->weight ? (const real*)a->weight + entry : NULL};
}

static inline vreal* table_of(const plan* p, int worker) {
  vreal* table = p->tables + worker * (p->a->points + 1) + 1;
  table[-1] = vsplat(0);
  return table;
}

// Shares the channels out `width` at a time, and the columns in at most `spans` parts.
static inline pcops_status run(pcops_context* ctx, plan* p, int64_t width, int64_t spans,
                               pcops_body body) {
  const pcops_gather_args* a = p->a;
  PCOPS_TRY(pcops_checked_indices(ctx, a, &p->idx));
  p->ahead = p->idx + PCOPS_LOOKAHEAD;
  if (p->rows_ahead) PCOPS_TRY(pcops_fetch_order(ctx, a, p->idx, &p->ahead));
  p->width = width;
  p->blocks = pcops_ceil_div(a->channels, width);
  const int64_t work = width * (a->columns * pcops_max(a->neighbors, 1) + a->points / 8 + 1);
  const int64_t wanted = pcops_ceil_div(4 * ctx->threads - 3, a->batch * p->blocks);
  p->spans = pcops_max(pcops_min(pcops_min(wanted, spans), work / CHUNK_ELEMENTS), 1);
  p->span = pcops_round_up(pcops_ceil_div(a->columns, p->spans), RUN);
  if (p->spans > 1) p->spans = pcops_max(pcops_ceil_div(a->columns, p->span), 1);
  // A chunk's first row has not been prefetched, so those chunks are longer.
  const int64_t grain = CHUNK_ELEMENTS / work * (p->rows_ahead ? 4 : 1);
  pcops_parallel(ctx, a->batch * p->blocks * p->spans, grain, body, p);
  return PCOPS_OK;
}

#endif
