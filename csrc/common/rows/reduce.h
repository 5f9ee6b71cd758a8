// What an entry of a row reduction's table stands for, on both devices.
#ifndef PCOPS_COMMON_ROWS_REDUCE_H
#define PCOPS_COMMON_ROWS_REDUCE_H

#include "common/base.h"
#include "pcops/reduce_rows.h"

// When scattering: the output row that `entry` names, or -1.
PCOPS_INLINE int64_t target_row(const pcops_reduce_rows_args* a, int64_t entry,
                                pcops_fault_flag fault) {
  return pcops_checked_index(pcops_index_at(a->table, entry), a->rows_out, fault);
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
                         (int32_t)(reversed ? k * a->rows_in + source : k * a->rows_out + row)};
  return term;
}

PCOPS_INLINE row_term scattered_term(const pcops_reduce_rows_args* a, int32_t entry) {
  const row_term term = {a->depth == 1 ? entry : entry % (int32_t)a->rows_in, entry};
  return term;
}

#endif
