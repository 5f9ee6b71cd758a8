// What sparse convolution and its weight gradient share: a register tile of a matrix product, and
// the lists of pairs that feed it.
#ifndef PCOPS_CPU_SPARSE_TILE_H
#define PCOPS_CPU_SPARSE_TILE_H

#include "common/sparse_conv.h"
#include "cpu/simd.h"

// A tile's sums and one row of its right operand fill the vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
enum { TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES, CACHE_LINE = 64 };

// sums[m][n] += the sum over t below `depth` of left[m][t * left_step] * right[t][n].
typedef struct {
  const real* left[TILE_ROWS];
  real* sums[TILE_ROWS];
  const real* right;  // (depth, the tile's width)
  int64_t depth, left_step;
} tile;

// Each sum is one chain in the order of t, whichever tile and place in it a row is given.
PCOPS_INLINE void multiply_vectors(const tile* t, int vectors) {
  vreal sums[TILE_ROWS][TILE_VECTORS] = {{{0}}};
  const real* right = t->right;
  const int64_t step = t->left_step, end = t->depth * step;
  for (int64_t at = 0; at < end; at += step, right += (ptrdiff_t)vectors * LANES) {
#pragma GCC unroll 6
    for (int m = 0; m < TILE_ROWS; m++) {
      const vreal x = vsplat(t->left[m][at]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < vectors; v++) {
        sums[m][v] = vmuladd(x, vload(right + v * LANES), sums[m][v]);
      }
    }
  }
#pragma GCC unroll 6
  for (int m = 0; m < TILE_ROWS; m++) {
    real* to = t->sums[m];
#pragma GCC unroll 4
    for (int64_t v = 0; v < vectors; v++)
      vstore(to + v * LANES, vload(to + v * LANES) + sums[m][v]);
  }
}

// `width` is a multiple of LANES, up to PANEL.
static inline void multiply_tile(const tile* t, int64_t width) {
  switch (width / LANES) {
#if TILE_VECTORS == 4
    case 4:
      multiply_vectors(t, 4);
      break;
    case 3:
      multiply_vectors(t, 3);
      break;
#endif
    case 2:
      multiply_vectors(t, 2);
      break;
    default:
      multiply_vectors(t, 1);
  }
}

PCOPS_INLINE void widen_row(real* to, const scalar* from, int64_t count) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) vstore(to + i, vwiden(from + i));
  for (; i < count; i++) to[i] = widen(from[i]);
}

typedef struct {
  int32_t in, out;
} row_pair;

// Lists offset k's pairs for the output rows [begin, end), and returns their number. `pairs` has
// room for one from each row. Most entries are empty, at random, so the loop does not branch.
static inline int64_t list_pairs(const pcops_neighbor_table* map, int64_t k, int64_t begin,
                                 int64_t end, row_pair* pairs, pcops_fault_flag fault) {
  const int32_t* rows = map->table + k * map->rows_out;
  const uint32_t rows_in = (uint32_t)map->rows_in;
  uint32_t highest = 0;
  for (int64_t o = begin; o < end; o++) {
    const uint32_t shifted = (uint32_t)rows[o] + 1;
    highest = shifted > highest ? shifted : highest;
  }
  if (highest > rows_in) pcops_report(fault, PCOPS_FAULT_PAIR);
  int64_t count = 0;
  for (int64_t o = begin; highest > 0 && o < end; o++) {
    const row_pair pair = {rows[o], (int32_t)o};
    pairs[count] = pair;
    count += (uint32_t)pair.in < rows_in;
  }
  return count;
}

// Brings a row to the second-level cache.
PCOPS_INLINE void prefetch_row(const void* rows, int64_t row, int64_t channels) {
  const int64_t bytes = channels * (int64_t)sizeof(scalar);
  const char* start = (const char*)rows + row * bytes;
  for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(start + at, 0, 2);
}

#endif
