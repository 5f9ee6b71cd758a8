// The GEMM micro-kernel, a register tile, that sparse convolution and its weight gradient share.
#ifndef PCOPS_CPU_SPARSE_CONV_TILE_H
#define PCOPS_CPU_SPARSE_CONV_TILE_H

#include "cpu/base/simd.h"

// A tile's sums and one row of its right operand fill the vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
enum { TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES, CACHE_LINE = 64 };

// Cache lines that will soon be read. A core can wait for only a few at once, so tiles ask for them
// one at a time, every `gap` steps of their arithmetic.
typedef struct {
  const char **next, **end;
  int64_t gap;
} prefetch_list;

PCOPS_INLINE void queue_row(prefetch_list* prefetches, const void* rows, int64_t row,
                            int64_t channels) {
  const int64_t bytes = channels * (int64_t)sizeof(scalar);
  const char* start = (const char*)rows + row * bytes;
  const char** end = prefetches->end;
  for (int64_t at = 0; at < bytes; at += CACHE_LINE) *end++ = start + at;
  if (((uintptr_t)rows | bytes) % CACHE_LINE != 0 && bytes > 0) *end++ = start + bytes - 1;
  prefetches->end = end;
}

// The most prefetches that one row makes.
PCOPS_INLINE int64_t prefetches_per_row(int64_t channels) {
  return channels * (int64_t)sizeof(scalar) / CACHE_LINE + 2;
}

// Spreads the prefetches over `steps` steps. Any that would not fit are asked for at once.
PCOPS_INLINE void spread_prefetches(prefetch_list* prefetches, int64_t steps) {
  while (prefetches->end - prefetches->next > steps) __builtin_prefetch(*prefetches->next++, 0, 2);
  prefetches->gap = pcops_max(steps / pcops_max(prefetches->end - prefetches->next, 1), 1);
}

// sums[m][n] += the sum over t below `depth` of left[m][t * left_step] * right[t][n].
typedef struct {
  const real* left[TILE_ROWS];
  real* sums[TILE_ROWS];
  const real* right;  // (depth, the tile's width)
  int64_t depth, left_step;
  bool fresh;  // `sums` holds nothing yet
} tile;

// Each sum is one chain in the order of t, whichever tile and place in it a row is given.
PCOPS_INLINE void multiply_vectors(const tile* t, int vectors, prefetch_list* prefetches) {
  for (int m = 0; m < TILE_ROWS; m++) {
    for (int64_t n = 0; n < (int64_t)vectors * VECTOR_BYTES; n += CACHE_LINE) {
      __builtin_prefetch((const char*)t->sums[m] + n, 1);
    }
  }
  vreal sums[TILE_ROWS][TILE_VECTORS] = {{{0}}};
  const real* right = t->right;
  const int64_t step = t->left_step, end = t->depth * step, gap = prefetches->gap * step;
  const char** line = prefetches->next;
  int64_t due = line < prefetches->end ? 0 : end;
  for (int64_t at = 0; at < end; at += step, right += (ptrdiff_t)vectors * LANES) {
    if (at == due) {
      __builtin_prefetch(*line++, 0, 2);
      due = line < prefetches->end ? due + gap : end;
    }
#pragma GCC unroll 6
    for (int m = 0; m < TILE_ROWS; m++) {
      const vreal x = vsplat(t->left[m][at]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < vectors; v++) {
        sums[m][v] = vmuladd(x, vload(right + v * LANES), sums[m][v]);
      }
    }
  }
  prefetches->next = line;
  const bool fresh = t->fresh;
#pragma GCC unroll 6
  for (int m = 0; m < TILE_ROWS; m++) {
    real* to = t->sums[m];
#pragma GCC unroll 4
    for (int64_t v = 0; v < vectors; v++) {
      vstore(to + v * LANES, fresh ? sums[m][v] : vload(to + v * LANES) + sums[m][v]);
    }
  }
}

// `width` is a multiple of LANES, up to PANEL.
static inline void multiply_tile(const tile* t, int64_t width, prefetch_list* prefetches) {
  switch (width / LANES) {
#if TILE_VECTORS == 4
    case 4:
      multiply_vectors(t, 4, prefetches);
      break;
    case 3:
      multiply_vectors(t, 3, prefetches);
      break;
#endif
    case 2:
      multiply_vectors(t, 2, prefetches);
      break;
    default:
      multiply_vectors(t, 1, prefetches);
  }
}

PCOPS_INLINE void widen_row(real* to, const scalar* from, int64_t count) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) vstore(to + i, vwiden(from + i));
  for (; i < count; i++) to[i] = widen(from[i]);
}

#endif
