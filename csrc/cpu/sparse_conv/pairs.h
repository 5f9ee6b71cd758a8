// Lists the pairs of a neighbour table.
#ifndef PCOPS_CPU_SPARSE_CONV_PAIRS_H
#define PCOPS_CPU_SPARSE_CONV_PAIRS_H

#include "common/sparse_conv/table.h"
#include "cpu/base/simd.h"

typedef struct {
  int32_t in, out;
} row_pair;

// Lists offset k's pairs for the output rows [begin, end), and returns their number. `pairs` has
// room for one from each row. Most entries are empty, at random, so the loops do not branch.
static inline int64_t list_pairs(const pcops_neighbor_table* map, int64_t k, int64_t begin,
                                 int64_t end, row_pair* pairs, pcops_fault_flag fault) {
  const int32_t* rows = map->table + k * map->rows_out;
  const uint32_t rows_in = (uint32_t)map->rows_in;
  int64_t count = 0, o = begin;
  uint32_t highest = 0;  // of the entries + 1
#ifdef __AVX512F__
  const __m512i limit = _mm512_set1_epi32((int)rows_in), one = _mm512_set1_epi32(1);
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512i highs = _mm512_setzero_si512();
  for (; o + 16 <= end; o += 16) {
    const __m512i entries = _mm512_loadu_si512(rows + o);
    highs = _mm512_max_epu32(highs, _mm512_add_epi32(entries, one));
    const __mmask16 found = _mm512_cmplt_epu32_mask(entries, limit);
    const __m512i outputs = _mm512_add_epi32(lanes, _mm512_set1_epi32((int)o));
    const __m512i in = _mm512_maskz_compress_epi32(found, entries);
    const __m512i out = _mm512_maskz_compress_epi32(found, outputs);
    _mm512_storeu_si512(pairs + count, _mm512_permutex2var_epi32(in, low, out));
    _mm512_storeu_si512(pairs + count + 8, _mm512_permutex2var_epi32(in, high, out));
    count += __builtin_popcount(found);
  }
  highest = _mm512_reduce_max_epu32(highs);
#endif
  for (int64_t i = o; i < end; i++) {
    const uint32_t shifted = (uint32_t)rows[i] + 1;
    highest = shifted > highest ? shifted : highest;
  }
  if (highest > rows_in) pcops_report(fault, PCOPS_FAULT_PAIR);
  for (; highest > 0 && o < end; o++) {
    const row_pair pair = {rows[o], (int32_t)o};
    pairs[count] = pair;
    count += (uint32_t)pair.in < rows_in;
  }
  return count;
}

#endif
