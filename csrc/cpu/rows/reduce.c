// Row reductions. Scattering first inverts the table by a counting sort.
//
// Variants: f32 f64 f16 bf16
#include "common/rows/reduce.h"
#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/rows/channels.h"

// A row's terms are taken a run at a time, which also keeps a long sum's rounding error small.
enum { RUN = 128, CHUNK_ELEMENTS = 1 << 16 };

typedef struct {
  const pcops_reduce_rows_args* a;
  pcops_fault_flag fault;
  // When scattering, row i has the entries order[starts[i]] to order[starts[i + 1] - 1].
  const int32_t *starts, *order;
  real* totals;  // `padded` for each worker
  int64_t padded;
} job;

static void add_run(const pcops_reduce_rows_args* a, const row_term* run, int count, real* totals) {
  real factors[RUN];
  for (int t = 0; t < count; t++) {
    factors[t] = a->weights ? ((const real*)a->weights)[run[t].entry] : 1;
    if (a->mode == PCOPS_ROWS_MEAN_BACKWARD) factors[t] /= (real)a->record[run[t].source];
  }
  const scalar* in = a->in;
  for (int64_t c = 0; c < a->channels; c += LANES) {
    vreal sum = {0};
    for (int t = 0; t < count; t++) {
      const vreal v = vwiden_up_to(in + run[t].source * a->channels + c, a->channels - c);
      sum = vmuladd(v, vsplat(factors[t]), sum);
    }
    vstore(totals + c, vload(totals + c) + sum);
  }
}

static void add_winners(const pcops_reduce_rows_args* a, row_term t, real* restrict totals) {
  const int64_t channels = a->channels;
  const scalar* in = (const scalar*)a->in + t.source * channels;
  const int32_t* winners = a->record + t.source * channels;
  for (int64_t c = 0; c < channels; c++) {
    const real v = widen(in[c]);
    totals[c] += winners[c] == t.entry ? v : 0;
  }
}

static void compete(const pcops_reduce_rows_args* a, row_term t, real* restrict best,
                    int32_t* restrict winners) {
  const int64_t channels = a->channels;
  const scalar* in = (const scalar*)a->in + t.source * channels;
  for (int64_t c = 0; c < channels; c++) {
    const real v = widen(in[c]);
    const int wins = (int)(winners[c] < 0) | ((int)!(v <= best[c]) & (int)!isnan(best[c]));
    best[c] = wins ? v : best[c];
    winners[c] = wins ? t.entry : winners[c];
  }
}

// Fills `run` from places [first, last) of `row`'s entries, and returns the number of terms.
static int collect(const job* work, int64_t row, int64_t first, int64_t last, row_term* run) {
  const pcops_reduce_rows_args* a = work->a;
  int count = 0;
  for (int64_t i = first; i < last; i++) {
    if (a->scatter) {
      run[count] = scattered_term(a, work->order[i]);
    } else {
      const int64_t index = pcops_index_at(a->table, i * a->rows_out + row);
      run[count] = gathered_term(a, i, row, index, work->fault);
    }
    count += run[count].source >= 0;
  }
  return count;
}

// Returns the number of terms.
static int32_t reduce_row(const job* work, int64_t row, real* totals) {
  const pcops_reduce_rows_args* a = work->a;
  const int64_t end = a->scatter ? work->starts[row + 1] : a->depth;
  int32_t terms = 0;
  for (int64_t first = a->scatter ? work->starts[row] : 0; first < end; first += RUN) {
    row_term run[RUN];
    const int count = collect(work, row, first, pcops_min(first + RUN, end), run);
    terms += count;
    if (a->mode == PCOPS_ROWS_MAX) {
      for (int t = 0; t < count; t++) compete(a, run[t], totals, a->record + row * a->channels);
    } else if (a->mode >= PCOPS_ROWS_MAX_BACKWARD) {
      for (int t = 0; t < count; t++) add_winners(a, run[t], totals);
    } else {
      add_run(a, run, count, totals);
    }
  }
  return terms;
}

static void reduce_chunk(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const pcops_reduce_rows_args* a = work->a;
  real* totals = work->totals + worker * work->padded;
  for (int64_t row = begin; row < end; row++) {
    for (int64_t c = 0; c < a->channels; c += LANES) vstore(totals + c, vsplat(0));
    if (a->mode == PCOPS_ROWS_MAX) {
      for (int64_t c = 0; c < a->channels; c++) a->record[row * a->channels + c] = -1;
    }
    const int32_t terms = reduce_row(work, row, totals);
    const bool mean = a->mode == PCOPS_ROWS_MEAN;
    if (mean) a->record[row] = terms;
    for (int64_t c = 0; c < a->channels; c += LANES) {
      const vreal total = mean && terms > 1 ? vload(totals + c) / (real)terms : vload(totals + c);
      vnarrow_up_to((scalar*)a->out + row * a->channels + c, total, a->channels - c);
    }
  }
}

// A counting sort of the entries by output row. The table is read once, so that a write to it from
// another thread cannot unbalance the counts.
static pcops_status sort_entries(pcops_context* ctx, job* work, int64_t entries) {
  const pcops_reduce_rows_args* a = work->a;
  int32_t *starts, *order, *rows;
  PCOPS_TRY_ALLOCATE(ctx, starts, a->rows_out + 2);
  PCOPS_TRY_ALLOCATE(ctx, order, entries);
  PCOPS_TRY_ALLOCATE(ctx, rows, entries);
  memset(starts, 0, (size_t)(a->rows_out + 2) * sizeof *starts);
  for (int64_t e = 0; e < entries; e++) {
    rows[e] = (int32_t)target_row(a, e, ctx->fault);
    if (rows[e] >= 0) starts[(int64_t)rows[e] + 2]++;
  }
  for (int64_t i = 2; i < a->rows_out + 2; i++) starts[i] += starts[i - 1];
  for (int64_t e = 0; e < entries; e++) {
    if (rows[e] >= 0) order[starts[rows[e] + 1]++] = (int32_t)e;
  }
  work->starts = starts;
  work->order = order;
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_reduce_rows)(pcops_context* ctx, const pcops_reduce_rows_args* a) {
  job work = {.a = a, .fault = ctx->fault, .padded = pcops_round_up(a->channels, 32)};
  const int64_t entries = a->depth * (a->scatter ? a->rows_in : a->rows_out);
  if (a->scatter) PCOPS_TRY(sort_entries(ctx, &work, entries));
  if (a->rows_out == 0) return PCOPS_OK;
  PCOPS_TRY_ALLOCATE(ctx, work.totals, ctx->threads * work.padded);
  const int64_t elements = a->rows_out * a->channels;
  pcops_prefer_huge_pages(a->out, elements * (int64_t)sizeof(scalar));
  if (a->mode == PCOPS_ROWS_MAX)
    pcops_prefer_huge_pages(a->record, elements * (int64_t)sizeof *a->record);
  const int64_t terms = pcops_max(entries / a->rows_out, 1);
  const int64_t grain = CHUNK_ELEMENTS / pcops_max(work.padded, 1) / terms;
  pcops_parallel(ctx, a->rows_out, grain, reduce_chunk, &work);
  return PCOPS_OK;
}
