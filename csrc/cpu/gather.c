// Where points are read many times, LANES channels are first transposed into a table with one
// vector for each point. Otherwise each channel is a scalar loop. Both forms add the same products
// in the same order, so the choice between them never shows in a result.
//
// Variants: f32 f64 f16 bf16
#include "cpu/channel_lanes.h"
#include "cpu/gather_indices.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

enum { CHUNK_ELEMENTS = 1 << 15, RUN = STORE_RUN, MAX_TABLE_POINTS = 1 << 18 };

// About what a core can count on in its second-level cache, and in the last.
enum { LINE_BYTES = 64, NEAR_BYTES = 1 << 19, CACHED_BYTES = 1 << 22 };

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

static task task_at(const plan* p, int64_t number) {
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

static vreal* table_of(const plan* p, int worker) {
  vreal* table = p->tables + worker * (p->a->points + 1) + 1;
  table[-1] = vsplat(0);
  return table;
}

static bool tables_pay(const pcops_gather_args* a) {
  // Transposing costs the same however few of the lanes hold a channel.
  return a->channels >= 3 && 3 * a->channels * a->neighbors >= LANES && a->points > 0 &&
         a->points <= MAX_TABLE_POINTS && a->columns * a->neighbors >= a->points;
}

// Whether rows come from memory, and what is read of one can wait in the cache.
static bool next_row_pays(const pcops_gather_args* a) {
  const int64_t row_bytes = a->points * (int64_t)sizeof(scalar);
  return a->channels >= 16 && a->batch * a->channels * row_bytes > CACHED_BYTES &&
         pcops_min(row_bytes, a->columns * a->neighbors * LINE_BYTES) <= NEAR_BYTES;
}

// `at` may lie outside the array.
PCOPS_INLINE void prefetch(const scalar* array, int64_t at) {
  __builtin_prefetch((const void*)((uintptr_t)array + at * sizeof(scalar)), 0, 2);
}

// Shares the channels out `width` at a time, and the columns in at most `spans` parts.
static pcops_status run(pcops_context* ctx, plan* p, int64_t width, int64_t spans,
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

static void copy_cached(scalar* out, const scalar* row, const int32_t* idx, int64_t count) {
  int64_t m = 0;
#if defined(PCOPS_TYPE_F32) && defined(__AVX512F__)
  for (; m + LANES <= count; m += LANES) {
    const __m512i at = _mm512_loadu_si512(idx + m);
    const vmask present = _mm512_cmpge_epi32_mask(at, _mm512_setzero_si512());
    vstore(out + m, _mm512_mask_i32gather_ps(vsplat(0), present, at, row, sizeof *row));
  }
#endif
  UNROLLED for (; m < count; m++) out[m] = idx[m] < 0 ? 0 : row[idx[m]];
}

static void gather_by_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const plan* p = state;
  const int64_t k = p->a->neighbors;
  for (int64_t number = begin; number < end; number++) {
    const task t = task_at(p, number);
    const scalar* features = p->a->features;
    const int64_t start = t.row * p->a->points, next = start + p->rows_ahead * p->a->points;
    scalar* out = (scalar*)p->a->out + t.row * p->a->columns;
    if (!t.weight && k == 1) {
      if (p->rows_ahead || p->a->points * sizeof(scalar) > NEAR_BYTES) {
        for (int64_t m = t.first; m < t.end; m++) {
          prefetch(features, next + t.ahead[m]);
          out[m] = t.idx[m] < 0 ? 0 : features[start + t.idx[m]];
        }
      } else {
        copy_cached(out + t.first, features + start, t.idx + t.first, t.end - t.first);
      }
      continue;
    }
    for (int64_t m = t.first; m < t.end; m++) {
      real sum = 0;
      for (int64_t e = m * k; t.weight && e < (m + 1) * k; e++) {
        prefetch(features, next + t.ahead[e]);
        if (t.idx[e] >= 0) sum += t.weight[e] * widen(features[start + t.idx[e]]);
      }
      out[m] = narrow(sum);
    }
  }
}

// A constant `k` unrolls the sum.
PCOPS_INLINE void blend(vreal* columns, int64_t count, const vreal* table, const int32_t* idx,
                        const real* weight, int64_t k) {
  for (int64_t j = 0; j < count; j++) {
    vreal sum = vsplat(0);
    for (int64_t e = j * k; e < (j + 1) * k; e++) {
      if (idx[e] >= 0) sum += weight[e] * table[idx[e]];
    }
    columns[j] = sum;
  }
}

static void gather_by_lanes(void* state, int64_t begin, int64_t end, int worker) {
  const plan* p = state;
  const int64_t n = p->a->points, stride = p->a->columns, k = p->a->neighbors;
  vreal* table = table_of(p, worker);
  for (int64_t number = begin; number < end; number++) {
    const task t = task_at(p, number);
    load_columns(table, (const scalar*)p->a->features + t.row * n, n, t.channels, n);
    for (int64_t m = t.first; m < t.end; m += RUN) {
      vreal columns[RUN];
      const int64_t count = pcops_min(RUN, t.end - m);
      if (!t.weight) {
        for (int64_t j = 0; j < count; j++) columns[j] = table[t.idx[m + j]];
      } else if (k == 3) {
        blend(columns, count, table, t.idx + m * 3, t.weight + m * 3, 3);
      } else {
        blend(columns, count, table, t.idx + m * k, t.weight + m * k, k);
      }
      store_columns(columns, (scalar*)p->a->out + t.row * stride + m, stride, t.channels, count);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_gather)(pcops_context* ctx, const pcops_gather_args* a) {
  plan p = {.a = a};
  pcops_prefer_huge_pages(a->out, a->batch * a->channels * a->columns * (int64_t)sizeof(scalar));
  if (!tables_pay(a)) {
    p.rows_ahead = next_row_pays(a);
    return run(ctx, &p, 1, a->columns, gather_by_rows);
  }
  PCOPS_SCRATCH(ctx, p.tables, ctx->threads * (a->points + 1));
  // Each span of columns builds its own table.
  return run(ctx, &p, LANES, a->columns * a->neighbors / a->points, gather_by_lanes);
}

static void scatter_by_rows(void* state, int64_t begin, int64_t end, int worker) {
  const plan* p = state;
  const int64_t n = p->a->points, k = p->a->neighbors;
  for (int64_t number = begin; number < end; number++) {
    const task t = task_at(p, number);
    const scalar* grad = p->a->grad;
    const int64_t start = t.row * p->a->columns;
    scalar* out = (scalar*)p->a->out + t.row * n;
    real* sums = p->sums ? p->sums + worker * n : (real*)out;
    // Half types need wide sums, but where terms are few, only at the points that have any.
    const bool few = p->sums && t.end * k < n / 8;
    if (!p->a->accumulate)
      memset(few ? (void*)out : sums, 0, n * (few ? sizeof *out : sizeof *sums));
    for (int64_t i = 0; p->a->accumulate && p->sums && !few && i < n; i++) sums[i] = widen(out[i]);
    for (int64_t e = 0; few && e < t.end * k; e++) {
      if (t.idx[e] >= 0) sums[t.idx[e]] = widen(out[t.idx[e]]);
    }
    const int64_t plain = t.weight ? 0 : t.end * k;
    UNROLLED for (int64_t m = 0; m < plain; m++) {
      if (t.idx[m] >= 0) sums[t.idx[m]] += widen(grad[start + m]);
    }
    for (int64_t m = 0; t.weight && m < t.end; m++) {
      for (int64_t e = m * k; e < (m + 1) * k; e++) {
        if (t.idx[e] >= 0) sums[t.idx[e]] += t.weight[e] * widen(grad[start + m]);
      }
    }
    for (int64_t e = 0; few && e < t.end * k; e++) {
      if (t.idx[e] >= 0) out[t.idx[e]] = narrow(sums[t.idx[e]]);
    }
    if (!p->sums || few) continue;
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) vnarrow(out + i, vload(sums + i));
    for (; i < n; i++) out[i] = narrow(sums[i]);
  }
}

static void scatter_by_lanes(void* state, int64_t begin, int64_t end, int worker) {
  const plan* p = state;
  const int64_t n = p->a->points, stride = p->a->columns, k = p->a->neighbors;
  vreal* table = table_of(p, worker);
  for (int64_t number = begin; number < end; number++) {
    const task t = task_at(p, number);
    const scalar* grad = (const scalar*)p->a->grad + t.row * stride;
    scalar* out = (scalar*)p->a->out + t.row * n;
    if (p->a->accumulate) {
      load_columns(table, out, n, t.channels, n);
    } else {
      memset(table, 0, n * sizeof(vreal));
    }
    for (int64_t m = 0; m < t.end; m += RUN) {
      vreal columns[RUN];
      const int64_t count = pcops_min(RUN, t.end - m);
      load_columns(columns, grad + m, stride, t.channels, count);
      // Terms without an index pile up in table[-1], which is never stored.
      for (int64_t j = 0; !t.weight && j < count; j++) table[t.idx[m + j]] += columns[j];
      for (int64_t j = 0, e = m * k; t.weight && j < count; j++) {
        for (; e < (m + j + 1) * k; e++) table[t.idx[e]] += t.weight[e] * columns[j];
      }
    }
    store_columns(table, out, n, t.channels, n);
  }
}

pcops_status PCOPS_VARIANT(pcops_gather_backward)(pcops_context* ctx, const pcops_gather_args* a) {
  plan p = {.a = a};
  pcops_prefer_huge_pages(a->out, a->batch * a->channels * a->points * (int64_t)sizeof(scalar));
  // A task owns its rows, so few rows keep more threads busy one at a time.
  const int64_t blocks = a->batch * pcops_ceil_div(a->channels, LANES);
  if (tables_pay(a) && 4 * blocks >= ctx->threads) {
    PCOPS_SCRATCH(ctx, p.tables, ctx->threads * (a->points + 1));
    return run(ctx, &p, LANES, 1, scatter_by_lanes);
  }
  if (sizeof(scalar) < sizeof(real)) PCOPS_SCRATCH(ctx, p.sums, ctx->threads * a->points);
  return run(ctx, &p, 1, 1, scatter_by_rows);
}
