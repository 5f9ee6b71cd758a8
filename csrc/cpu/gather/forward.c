// Gathering, grouping and interpolation.
//
// Variants: f32 f64 f16 bf16
#include "common/gather/kernels.h"
#include "cpu/base/pages.h"
#include "cpu/gather/gather.h"

// About what a core can count on in its second-level cache, and in the last.
enum { LINE_BYTES = 64, NEAR_BYTES = 1 << 19, CACHED_BYTES = 1 << 22 };

// Whether rows come from memory, and what is read of one can wait in the cache.
static bool next_row_pays(const pcops_gather_args* a) {
  const int64_t row_bytes = a->points * (int64_t)sizeof(scalar);
  return a->channels >= 16 && a->batch * a->channels * row_bytes > CACHED_BYTES &&
         pcops_min(row_bytes, a->columns * a->neighbors * LINE_BYTES) <= NEAR_BYTES;
}

// `at` may lie outside the array.
PCOPS_INLINE void prefetch(const scalar* array, int64_t at) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): such a pointer may not be formed by arithmetic
  __builtin_prefetch((const void*)((uintptr_t)array + at * sizeof(scalar)), 0, 2);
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
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest_gather, can_run, a, ctx->threads);
  pcops_note_kernel(kernel);
  if (kernel == CPU_GATHER_ROWS) {
    p.rows_ahead = next_row_pays(a);
    return run(ctx, &p, 1, a->columns, gather_by_rows);
  }
  PCOPS_TRY_ALLOCATE(ctx, p.tables, ctx->threads * (a->points + 1));
  // Each span of columns builds its own table.
  return run(ctx, &p, LANES, a->columns * a->neighbors / a->points, gather_by_lanes);
}
