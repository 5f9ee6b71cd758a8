// Rows of an image in scratch memory, and sums over windows of them.
//
// Loops run in whole vectors, so every row has the slack that `row_pitch` gives it. No sum is ever
// subtracted: a large value, or a NaN, reaches only the windows that hold it.
#ifndef PCOPS_CPU_IMAGE_ROWS_H
#define PCOPS_CPU_IMAGE_ROWS_H

#include "common/generic.h"

#define FOR_VECTORS(x, n) for (int64_t x = 0; (x) < (n); (x) += LANES)

PCOPS_INLINE int64_t row_pitch(int64_t n) { return pcops_round_up(n, LANES) + 2 * LANES; }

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

static inline void store_row(void* data, pcops_dtype dtype, int64_t first, const real* from,
                             int64_t n) {
  if (dtype == PCOPS_F32) {
    for (int64_t x = 0; x < n; x++) store_element(data, PCOPS_F32, first + x, from[x]);
  } else if (dtype == PCOPS_BF16) {
    for (int64_t x = 0; x < n; x++) store_element(data, PCOPS_BF16, first + x, from[x]);
  } else {
    for (int64_t x = 0; x < n; x++) store_element(data, dtype, first + x, from[x]);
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

PCOPS_INLINE vreal add_term(vreal sum, row_terms t, int64_t row, int64_t x) {
  const vreal a = vload(t.a + row * t.a_pitch + x);
  return t.b ? vmuladd(a, vload(t.b + row * t.b_pitch + x), sum) : sum + a;
}

// Row j of `sums` is the sum of terms j to j + block - 1, for `rows` up to `block`. Those windows
// share their middle, so each is the middle and a suffix above it, plus a prefix below.
PCOPS_INLINE void sum_down(real* sums, int64_t pitch, row_terms terms, int64_t block, int64_t rows,
                           int64_t n) {
  FOR_VECTORS(x, n) {
    vreal above = vsplat(0), below = above;
    for (int64_t j = block - 1; j >= rows; j--) above = add_term(above, terms, j, x);
    for (int64_t j = rows - 1; j >= 0; j--) {
      above = add_term(above, terms, j, x);
      vstore(sums + j * pitch + x, above);
    }
    for (int64_t j = 1; j < rows; j++) {
      below = add_term(below, terms, block - 1 + j, x);
      vadd_to(sums + j * pitch + x, below);
    }
  }
}

// row[x] becomes the sum of row[x] to row[x + block - 1], for x below `n`. `spare` is another row.
static inline void sum_along(real* row, real* spare, int64_t block, int64_t n) {
  const int64_t fours = block < 8 ? 0 : block / 4 * 4;
  FOR_VECTORS(x, fours ? pcops_round_up(n, LANES) + fours - 4 : 0) {
    const real* at = row + x;
    vstore(spare + x, (vload(at) + vload(at + 1)) + (vload(at + 2) + vload(at + 3)));
  }
  FOR_VECTORS(x, n) {
    vreal sum = vsplat(0);
    for (int64_t i = 0; i < fours; i += 4) sum += vload(spare + x + i);
    for (int64_t i = fours; i < block; i++) sum += vload(row + x + i);
    vstore(row + x, sum);
  }
}

#endif
