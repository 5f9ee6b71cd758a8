// Rows of an image in scratch memory, and sums over windows of them.
//
// Loops run in whole vectors, so every row has the slack that `row_pitch` gives it. No sum is ever
// subtracted: a large value, or a NaN, reaches only the windows that hold it.
#ifndef PCOPS_CPU_STEREO_IMAGE_ROWS_H
#define PCOPS_CPU_STEREO_IMAGE_ROWS_H

#include "common/generic.h"

#define FOR_VECTORS(x, n) for (int64_t x = 0; (x) < (n); (x) += LANES)

// Loops over a window are short, so they work on a group of vectors at a time.
enum { GROUP = 4, GROUP_LANES = GROUP * LANES };
#define FOR_GROUPS(x, n) for (int64_t x = 0; (x) < (n); (x) += GROUP_LANES)
#define FOR_GROUP(g) _Pragma("GCC unroll 4") for (int64_t g = 0; (g) < GROUP; (g)++)

// An odd number of vectors, which spreads a column over the cache's sets.
PCOPS_INLINE int64_t row_pitch(int64_t n) {
  return pcops_round_up(n, GROUP_LANES) + GROUP_LANES + LANES;
}

PCOPS_INLINE void vadd_to(real* to, vreal v) { vstore(to, vload(to) + v); }

static inline void fill_row(real* to, real value, int64_t n) {
  for (int64_t x = 0; x < n; x++) to[x] = value;
}

// The type is a constant in each branch, which lets the compiler vectorise it.
static inline void load_row(real* to, const void* data, pcops_dtype dtype, int64_t first,
                            int64_t n) {
  if (dtype == PCOPS_F32) {
    for (int64_t x = 0; x < n; x++) load_element(to + x, data, PCOPS_F32, first + x);
  } else if (dtype == PCOPS_BF16) {
    for (int64_t x = 0; x < n; x++) load_element(to + x, data, PCOPS_BF16, first + x);
  } else {
    for (int64_t x = 0; x < n; x++) load_element(to + x, data, dtype, first + x);
  }
}

// The row where it lies if it has the type `real`, or else a copy in `spare`.
static inline const real* view_row(real* spare, const void* data, pcops_dtype dtype, int64_t first,
                                   int64_t n) {
  if (dtype == BY_REAL(PCOPS_F32, PCOPS_F64)) return (const real*)data + first;
  load_row(spare, data, dtype, first, n);
  return spare;
}

static inline void store_row(void* data, pcops_dtype dtype, int64_t first, const real* from,
                             real scale, int64_t n) {
  if (dtype == PCOPS_F32) {
    for (int64_t x = 0; x < n; x++) store_element(data, PCOPS_F32, first + x, from[x] * scale);
  } else if (dtype == PCOPS_BF16) {
    for (int64_t x = 0; x < n; x++) store_element(data, PCOPS_BF16, first + x, from[x] * scale);
  } else {
    for (int64_t x = 0; x < n; x++) store_element(data, dtype, first + x, from[x] * scale);
  }
}

// Repeats the ends of the `n` values at `before` over the rest of a row of `pitch`.
static inline void replicate_ends(real* row, int64_t before, int64_t n, int64_t pitch) {
  fill_row(row, row[before], before);
  fill_row(row + before + n, row[before + n - 1], pitch - before - n);
}

// Rows of `a`, multiplied by those of `b` unless that is NULL.
typedef struct {
  const real* a;
  int64_t a_pitch;
  const real* b;
  int64_t b_pitch;
} row_terms;

PCOPS_INLINE void add_terms(vreal* sums, row_terms t, int64_t row, int64_t x) {
  FOR_GROUP(g) {
    const vreal a = vload(t.a + row * t.a_pitch + x + g * LANES);
    sums[g] = t.b ? vmuladd(a, vload(t.b + row * t.b_pitch + x + g * LANES), sums[g]) : sums[g] + a;
  }
}

// Row j of `sums` is the sum of terms j to j + block - 1, for `rows` up to `block`. Those windows
// share their middle, so each is the middle and a suffix above it, plus a prefix below.
PCOPS_INLINE void sum_down(real* sums, int64_t pitch, row_terms terms, int64_t block, int64_t rows,
                           int64_t n) {
  FOR_GROUPS(x, n) {
    vreal above[GROUP] = {0}, below[GROUP] = {0};
    for (int64_t j = block - 1; j >= rows; j--) add_terms(above, terms, j, x);
    for (int64_t j = rows - 1; j >= 0; j--) {
      add_terms(above, terms, j, x);
      FOR_GROUP(g) vstore(sums + j * pitch + x + g * LANES, above[g]);
    }
    for (int64_t j = 1; j < rows; j++) {
      add_terms(below, terms, block - 1 + j, x);
      FOR_GROUP(g) vadd_to(sums + j * pitch + x + g * LANES, below[g]);
    }
  }
}

// Sums along a row take two steps. The first adds its terms in threes, for `n` windows.
PCOPS_INLINE void sum_threes(real* threes, const real* row, int64_t block, int64_t n) {
  FOR_VECTORS(x, block < 6 ? 0 : n + block / 3 * 3 - 3) {
    vstore(threes + x, vload(row + x) + vload(row + x + 1) + vload(row + x + 2));
  }
}

// The second gives the sums of the group of windows that start at `x`.
PCOPS_INLINE void sum_group(vreal* sums, const real* threes, const real* row, int64_t block,
                            int64_t x) {
  const int64_t summed = block < 6 ? 0 : block / 3 * 3;
  FOR_GROUP(g) sums[g] = vload((summed ? threes : row) + x + g * LANES);
  for (int64_t i = 3; i < summed; i += 3) add_terms(sums, (row_terms){.a = threes}, 0, x + i);
  for (int64_t i = summed ? summed : 1; i < block; i++)
    add_terms(sums, (row_terms){.a = row}, 0, x + i);
}

// row[x] becomes the sum of row[x] to row[x + block - 1], for x below `n`. `spare` is another row.
static inline void sum_along(real* row, real* spare, int64_t block, int64_t n) {
  sum_threes(spare, row, block, n);
  FOR_GROUPS(x, n) {
    vreal sums[GROUP];
    sum_group(sums, spare, row, block, x);
    FOR_GROUP(g) vstore(row + x + g * LANES, sums[g]);
  }
}

#endif
