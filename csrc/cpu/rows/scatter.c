// Scatters rows straight into their totals, on one thread. For a few channels that is quicker than
// sorting the entries. Integers, which the "any" variant serves, always take this path.
//
// Variants: f32 f64 f16 bf16 any
#include "cpu/rows/scatter.h"

#include "cpu/base/parallel.h"

// Floating totals are doubles, so that a long sum in one line keeps its precision.
#ifdef PCOPS_TYPE_ANY
typedef int64_t element;
typedef int64_t wide;
PCOPS_INLINE wide widened(element x) { return x; }
PCOPS_INLINE wide plus(wide a, wide b) { return (wide)((uint64_t)a + (uint64_t)b); }
PCOPS_INLINE element divided(wide sum, int32_t terms) { return floored_mean(sum, terms); }
#else
typedef scalar element;
typedef double wide;
PCOPS_INLINE wide widened(element x) { return widen(x); }
PCOPS_INLINE wide plus(wide a, wide b) { return a + b; }
PCOPS_INLINE element divided(wide sum, int32_t terms) {
  return narrow((real)(terms > 1 ? sum / terms : sum));
}
#endif

enum { ENTRIES_BETWEEN_POLLS = 1 << 16 };

// `record` counts a mean's terms, or holds an extreme's winners.
PCOPS_INLINE void take_entries(pcops_rows_mode mode, int64_t channels,
                               const pcops_reduce_rows_args* args, int64_t begin, int64_t end,
                               wide* restrict totals, int32_t* restrict record,
                               pcops_fault_flag fault) {
  const pcops_reduce_rows_args a = *args;
  for (int64_t entry = begin; entry < end; entry++) {
    const int64_t row = pcops_checked_index(pcops_index_at(a.table, entry), a.rows_out, fault);
    if (row < 0) continue;
    const element* in = (const element*)a.in + scattered_term(&a, (int32_t)entry).source * channels;
    if (mode == PCOPS_ROWS_MEAN) record[row]++;
    for (int64_t c = 0, at = row * channels; c < channels; c++, at++) {
      const wide value = widened(in[c]), total = totals[at];
      if (mode == PCOPS_ROWS_SUM || mode == PCOPS_ROWS_MEAN) {
        totals[at] = plus(total, value);
        continue;
      }
      const int loses = mode == PCOPS_ROWS_MAX ? value <= total : value >= total;
      const int wins = (int)(record[at] < 0) | ((int)!loses & (int)!isnan((double)total));
      totals[at] = wins ? value : total;
      record[at] = wins ? (int32_t)entry : record[at];
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_scatter_directly)(pcops_context* ctx,
                                                   const pcops_reduce_rows_args* a) {
  const bool mean = a->mode == PCOPS_ROWS_MEAN;
  const int64_t elements = a->rows_out * a->channels, entries = a->depth * a->rows_in;
  const int64_t recorded = is_extreme(a) ? elements : mean * a->rows_out;
  wide* totals;
  int32_t* record = a->record;
  PCOPS_TRY_ALLOCATE(ctx, totals, elements);
  if (!record) PCOPS_TRY_ALLOCATE(ctx, record, recorded);
  memset(totals, 0, (size_t)elements * sizeof *totals);
  memset(record, mean ? 0 : -1, (size_t)recorded * sizeof *record);
  for (int64_t begin = 0; begin < entries; begin += ENTRIES_BETWEEN_POLLS) {
    const int64_t end = pcops_min(begin + ENTRIES_BETWEEN_POLLS, entries);
    if (a->mode == PCOPS_ROWS_SUM && a->channels == 1) {
      take_entries(PCOPS_ROWS_SUM, 1, a, begin, end, totals, record, ctx->fault);
    } else {
      take_entries(a->mode, a->channels, a, begin, end, totals, record, ctx->fault);
    }
    pcops_leave_if_stopped(ctx);
  }
  for (int64_t row = 0, at = 0; row < a->rows_out; row++) {
    for (int64_t c = 0; c < a->channels; c++, at++)
      ((element*)a->out)[at] = divided(totals[at], mean ? record[row] : 1);
  }
  return PCOPS_OK;
}

#ifdef PCOPS_TYPE_ANY
pcops_status PCOPS_VARIANT(pcops_reduce_rows)(pcops_context* ctx, const pcops_reduce_rows_args* a) {
  pcops_reduce_rows_args indexed = *a;
  if (a->ptr.data) {
    pcops_segment_index_args expand = {a->rows_in, a->rows_out, a->ptr, a->partial, NULL};
    PCOPS_TRY_ALLOCATE(ctx, expand.out, a->rows_in);
    PCOPS_TRY(pcops_segment_index(ctx, &expand));
    indexed.table = (pcops_indices){expand.out, PCOPS_I32};
  }
  return PCOPS_VARIANT(pcops_scatter_directly)(ctx, &indexed);
}
#endif
