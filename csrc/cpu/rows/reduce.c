// Row reductions of floating types, with channels in the vector lanes.
//
// Variants: f32 f64 f16 bf16
#include "common/rows/reduce.h"
#include "cpu/base/pages.h"
#include "cpu/rows/channels.h"
#include "cpu/rows/scatter.h"
#include "cpu/rows/segments.h"

// A row's terms are taken a run at a time, which also keeps a long sum's rounding error small.
enum { RUN = 64, PREFETCH_PLACES = 12 };

typedef int32_t ventries __attribute__((vector_size(LANES * sizeof(int32_t))));

// A total holds a vreal for each vector of channels. For an extreme, a vint of winners follows
// each.
typedef struct {
  pcops_reduce_rows_args a;
  segment_list list;
  pcops_fault_flag fault;
  int64_t vectors;
  real sign;  // a minimum is the maximum of the negated values
} job;

typedef struct {
  vreal values;
  vint winners;
} leader;

// Fills `run` from places [first, last) of `row`, and returns the number of terms.
PCOPS_INLINE int collect(const job* work, int64_t row, int64_t first, int64_t last, row_term* run) {
  const pcops_reduce_rows_args* a = &work->a;
  int count = 0;
  for (int64_t i = first; i < last; i++) {
    int64_t coming = -1;
    if (a->scatter) {
      run[count] = scattered_term(a, entry_at(&work->list, i));
      if (work->list.order && i + PREFETCH_PLACES < work->list.starts[a->rows_out]) {
        coming = scattered_term(a, work->list.order[i + PREFETCH_PLACES]).source;
      }
    } else {
      run[count] =
          gathered_term(a, i, row, pcops_index_at(a->table, entry_of(a, i, row)), work->fault);
      if (row + 4 < a->rows_out) coming = pcops_index_at(a->table, entry_of(a, i, row + 4));
    }
    if ((uint64_t)coming < (uint64_t)a->rows_in) {
      prefetch_row((const scalar*)a->in + coming * a->channels,
                   a->channels * (int64_t)sizeof(scalar));
      if (follows_winners(a)) prefetch_row(a->record + coming * a->channels, a->channels * 4);
    }
    count += run[count].source >= 0;
  }
  return count;
}

PCOPS_INLINE vreal term_at(const pcops_reduce_rows_args* a, row_term term, int64_t c) {
  return vwiden_up_to((const scalar*)a->in + term.source * a->channels + c, a->channels - c);
}

// The lanes in which `term` was recorded as the winner.
PCOPS_INLINE vint won(const pcops_reduce_rows_args* a, row_term term, int64_t c) {
  const int32_t* record = a->record + term.source * a->channels + c;
  ventries winners = {0};
  if (a->channels - c >= LANES) {
    memcpy(&winners, record, sizeof winners);
  } else {
    FOR_LANES(i) winners[i] = c + i < a->channels ? record[i] : -1;
  }
  return __builtin_convertvector(winners == term.entry, vint);
}

PCOPS_INLINE void add_run(const job* work, const row_term* run, int count, bool first,
                          vreal* sums) {
  const pcops_reduce_rows_args* a = &work->a;
  real factors[RUN];
  for (int t = 0; t < count; t++) {
    factors[t] = a->weights ? ((const real*)a->weights)[run[t].entry] : 1;
    if (a->mode == PCOPS_ROWS_MEAN_BACKWARD) factors[t] /= (real)a->record[run[t].source];
  }
  for (int64_t v = 0; v < work->vectors; v++) {
    vreal sum = {0};
    if (follows_winners(a)) {
      for (int t = 0; t < count; t++)
        sum += (vreal)((vint)term_at(a, run[t], v * LANES) & won(a, run[t], v * LANES));
    } else {
      for (int t = 0; t < count; t++)
        sum = vmuladd(term_at(a, run[t], v * LANES), vsplat(factors[t]), sum);
    }
    sums[v] = first ? sum : sums[v] + sum;
  }
}

static int32_t take_sum(const void* state, int64_t row, int64_t begin, int64_t end, void* total) {
  int32_t terms = 0;
  for (int64_t first = begin; first == begin || first < end; first += RUN) {
    row_term run[RUN];
    const int count = collect(state, row, first, pcops_min(first + RUN, end), run);
    add_run(state, run, count, first == begin, total);
    terms += count;
  }
  return terms;
}

static void merge_sums(const void* state, void* total, const void* later) {
  for (int64_t v = 0; v < ((const job*)state)->vectors; v++)
    ((vreal*)total)[v] += ((const vreal*)later)[v];
}

static void store_sum(const void* state, int64_t row, int32_t terms, const void* total) {
  const pcops_reduce_rows_args* a = &((const job*)state)->a;
  const bool mean = a->mode == PCOPS_ROWS_MEAN;
  if (mean && a->record) a->record[row] = terms;
  const vreal* sums = total;
  for (int64_t c = 0; c < a->channels; c += LANES, sums++) {
    vnarrow_up_to((scalar*)a->out + row * a->channels + c,
                  mean && terms > 1 ? *sums / (real)terms : *sums, a->channels - c);
  }
}

// `best` has a winner already. It keeps a tie, and a NaN.
PCOPS_INLINE leader compete(leader best, vreal values, vint entries) {
  const vmask wins = (vmask)(~vle(values, best.values) & veq(best.values, best.values));
  return (leader){vselect(wins, values, best.values),
                  (vint)vselect(wins, (vreal)entries, (vreal)best.winners)};
}

static int32_t take_extreme(const void* state, int64_t row, int64_t begin, int64_t end,
                            void* total) {
  const job* work = state;
  leader* leaders = total;
  int32_t terms = 0;
  for (int64_t first = begin; first < end; first += RUN) {
    row_term run[RUN];
    const int count = collect(work, row, first, pcops_min(first + RUN, end), run);
    for (int64_t v = 0; count > 0 && v < work->vectors; v++) {
      leader best = terms > 0 ? leaders[v]
                              : (leader){term_at(&work->a, run[0], v * LANES) * work->sign,
                                         (vint){0} + run[0].entry};
      for (int t = terms == 0; t < count; t++) {
        best = compete(best, term_at(&work->a, run[t], v * LANES) * work->sign,
                       (vint){0} + run[t].entry);
      }
      leaders[v] = best;
    }
    terms += count;
  }
  for (int64_t v = 0; terms == 0 && v < work->vectors; v++)
    leaders[v] = (leader){vsplat(0) * work->sign, (vint){0} - 1};
  return terms;
}

static void merge_extremes(const void* state, void* total, const void* later) {
  leader* best = total;
  const leader* other = later;
  for (int64_t v = 0; v < ((const job*)state)->vectors; v++) {
    best[v] =
        best[v].winners[0] < 0 ? other[v] : compete(best[v], other[v].values, other[v].winners);
  }
}

static void store_extreme(const void* state, int64_t row, int32_t terms, const void* total) {
  (void)terms;
  const job* work = state;
  const pcops_reduce_rows_args* a = &work->a;
  const leader* best = total;
  for (int64_t c = 0, at = row * a->channels; c < a->channels; c += LANES, best++) {
    vnarrow_up_to((scalar*)a->out + at + c, best->values * work->sign, a->channels - c);
    if (!a->record) continue;
    const ventries winners = __builtin_convertvector(best->winners, ventries);
    if (a->channels - c >= LANES) {
      memcpy(a->record + at + c, &winners, sizeof winners);
    } else {
      FOR_LANES(i) {
        if (c + i < a->channels) a->record[at + c + i] = winners[i];
      }
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_reduce_rows)(pcops_context* ctx, const pcops_reduce_rows_args* a) {
  job work = {*a,
              {a->rows_out, a->depth, NULL, NULL},
              ctx->fault,
              pcops_ceil_div(a->channels, LANES),
              a->mode == PCOPS_ROWS_MIN ? -1 : 1};
  const grouping groups = grouping_of(a);
  if (a->scatter) {
    const pcops_kernel kernel = PCOPS_CHOOSE(fastest_scatter, scatter_can_run, a);
    pcops_note_kernel(kernel);
    if (kernel == CPU_SCATTER_ROWS_DIRECT) return PCOPS_VARIANT(pcops_scatter_directly)(ctx, a);
    PCOPS_TRY(pcops_list_segments(ctx, &groups, &work.list));
  }
  const int64_t elements = a->rows_out * a->channels;
  pcops_prefer_huge_pages(a->out, elements * (int64_t)sizeof(scalar));
  if (is_extreme(a) && a->record)
    pcops_prefer_huge_pages(a->record, elements * (int64_t)sizeof *a->record);
  const reduction sum = {work.vectors * VECTOR_BYTES, take_sum, merge_sums, store_sum};
  const reduction extreme = {2 * sum.bytes, take_extreme, merge_extremes, store_extreme};
  return pcops_reduce_segments(ctx, &work.list, is_extreme(a) ? &extreme : &sum, &work);
}
