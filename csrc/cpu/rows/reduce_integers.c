// Row reductions of int64, which only scatter.
//
// Variants: any
#include "common/rows/reduce.h"
#include "cpu/base/simd.h"
#include "cpu/rows/segments.h"

typedef struct {
  const pcops_reduce_rows_args* a;
  segment_list list;
} job;

// One channel's total. `entry` is the winner of an extreme, and -1 while there is no term.
typedef struct {
  int64_t value, entry;
} tally;

PCOPS_INLINE tally combined(pcops_rows_mode mode, tally a, tally later) {
  if (mode == PCOPS_ROWS_MAX) return a.entry < 0 || later.value > a.value ? later : a;
  if (mode == PCOPS_ROWS_MIN) return a.entry < 0 || later.value < a.value ? later : a;
  return (tally){(int64_t)((uint64_t)a.value + (uint64_t)later.value), 0};
}

static int32_t take(const void* state, int64_t row, int64_t begin, int64_t end, void* total) {
  (void)row;
  const job* work = state;
  const pcops_reduce_rows_args a = *work->a;
  tally* tallies = total;
  for (int64_t c = 0; c < a.channels; c++) tallies[c] = (tally){0, -1};
  for (int64_t place = begin; place < end; place++) {
    const row_term term = scattered_term(&a, entry_at(&work->list, place));
    const int64_t* values = (const int64_t*)a.in + term.source * a.channels;
    for (int64_t c = 0; c < a.channels; c++)
      tallies[c] = combined(a.mode, tallies[c], (tally){values[c], term.entry});
  }
  return (int32_t)(end - begin);
}

static void merge(const void* state, void* total, const void* later) {
  const pcops_reduce_rows_args* a = ((const job*)state)->a;
  tally* tallies = total;
  for (int64_t c = 0; c < a->channels; c++)
    tallies[c] = combined(a->mode, tallies[c], ((const tally*)later)[c]);
}

static void store(const void* state, int64_t row, int32_t terms, const void* total) {
  const pcops_reduce_rows_args* a = ((const job*)state)->a;
  const tally* tallies = total;
  const bool mean = a->mode == PCOPS_ROWS_MEAN;
  if (mean && a->record) a->record[row] = terms;
  for (int64_t c = 0, at = row * a->channels; c < a->channels; c++) {
    ((int64_t*)a->out)[at + c] = floored_mean(tallies[c].value, mean ? terms : 1);
    if (is_extreme(a) && a->record) a->record[at + c] = (int32_t)tallies[c].entry;
  }
}

pcops_status PCOPS_VARIANT(pcops_reduce_rows)(pcops_context* ctx, const pcops_reduce_rows_args* a) {
  job work = {.a = a};
  const grouping groups = grouping_of(a);
  PCOPS_TRY(pcops_list_segments(ctx, &groups, &work.list));
  const reduction how = {a->channels * (int64_t)sizeof(tally), take, merge, store};
  return pcops_reduce_segments(ctx, &work.list, &how, &work);
}
