#ifndef PCOPS_COMMON_CROSSCHECK_H
#define PCOPS_COMMON_CROSSCHECK_H

#include "common/base.h"
#include "pcops/crosscheck.h"

PCOPS_INLINE bool crosscheck_at(const pcops_crosscheck_args* a, int64_t b, int64_t i,
                                pcops_fault_flag flag) {
  const int64_t index = pcops_max(pcops_index_at(a->forward, b * a->n + i), -1);
  const int64_t j = pcops_checked_index(index, a->m, flag);
  return j >= 0 && pcops_index_at(a->backward, b * a->m + j) == i;
}

#endif
