#ifndef PCOPS_COMMON_REDUCE_ROWS_H
#define PCOPS_COMMON_REDUCE_ROWS_H

#include "common/base.h"
#include "pcops/reduce_rows.h"

// The row that `entry` names, of the output when scattering and else of the input, or -1.
PCOPS_INLINE int64_t linked_row(const pcops_reduce_rows_args* a, int64_t entry,
                                pcops_fault_flag fault) {
  const int64_t rows = a->scatter ? a->rows_out : a->rows_in;
  return pcops_checked_index(pcops_index_at(a->table, entry), rows, fault);
}

#endif
