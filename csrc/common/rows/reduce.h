// What an entry of a row reduction's table stands for, on both devices.
#ifndef PCOPS_COMMON_ROWS_REDUCE_H
#define PCOPS_COMMON_ROWS_REDUCE_H

#include "common/rows/segments.h"
#include "pcops/reduce_rows.h"

PCOPS_INLINE bool is_extreme(const pcops_reduce_rows_args* a) {
  return a->mode == PCOPS_ROWS_MAX || a->mode == PCOPS_ROWS_MIN;
}

// Whether only the terms that won a maximum or minimum count.
PCOPS_INLINE bool follows_winners(const pcops_reduce_rows_args* a) {
  return a->mode == PCOPS_ROWS_MAX_BACKWARD || a->mode == PCOPS_ROWS_MAX_REVERSED;
}

PCOPS_INLINE bool is_backward(const pcops_reduce_rows_args* a) {
  return a->mode == PCOPS_ROWS_MEAN_BACKWARD || follows_winners(a);
}

// When scattering: how the entries are grouped by output row.
PCOPS_INLINE grouping grouping_of(const pcops_reduce_rows_args* a) {
  const grouping groups = {a->depth * a->rows_in, a->rows_out, a->table, a->ptr, a->partial};
  return groups;
}

// The mean of `terms` integers, rounded down.
PCOPS_INLINE int64_t floored_mean(int64_t sum, int64_t terms) {
  return terms > 1 ? sum / terms - (sum % terms < 0) : sum;
}

// When gathering: the entry that holds the k-th term of `row`.
PCOPS_INLINE int64_t entry_of(const pcops_reduce_rows_args* a, int64_t k, int64_t row) {
  return a->row_major ? row * a->depth + k : k * a->rows_out + row;
}

// A row of `in`, or -1 for none, and the entry under which it is weighed or recorded.
typedef struct {
  int32_t source, entry;
} row_term;

// When gathering: what `index`, found at (k, row) of the table, stands for.
PCOPS_INLINE row_term gathered_term(const pcops_reduce_rows_args* a, int64_t k, int64_t row,
                                    int64_t index, pcops_fault_flag fault) {
  const int64_t source = pcops_checked_index(index, a->rows_in, fault);
  const bool reversed = a->mode == PCOPS_ROWS_MAX_REVERSED;
  const row_term term = {(int32_t)source,
                         (int32_t)(reversed ? k * a->rows_in + source : entry_of(a, k, row))};
  return term;
}

PCOPS_INLINE row_term scattered_term(const pcops_reduce_rows_args* a, int32_t entry) {
  row_term term = {entry, entry};
  if (a->depth != 1) {
    term.source = (int32_t)(a->row_major ? (uint32_t)entry / (uint32_t)a->depth
                                         : (uint32_t)entry % (uint32_t)a->rows_in);
  }
  return term;
}

#endif
