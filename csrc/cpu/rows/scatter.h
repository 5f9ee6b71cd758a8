// Scattering without a sort, and when it is chosen.
#ifndef PCOPS_CPU_ROWS_SCATTER_H
#define PCOPS_CPU_ROWS_SCATTER_H

#include "common/rows/kernels.h"
#include "common/rows/reduce.h"
#include "cpu/base/simd.h"
#include "pcops/rows.h"

// Sorting an entry costs about as much as adding this many channels one at a time.
enum { MOST_DIRECT_CHANNELS = 4 };

static inline bool scatter_can_run(pcops_kernel kernel, const pcops_reduce_rows_args* a) {
  return kernel == CPU_SCATTER_ROWS_SORTED || (!a->ptr.data && !a->weights && !is_backward(a));
}

static inline pcops_kernel fastest_scatter(const pcops_reduce_rows_args* a) {
  return a->channels <= MOST_DIRECT_CHANNELS && scatter_can_run(CPU_SCATTER_ROWS_DIRECT, a)
             ? CPU_SCATTER_ROWS_DIRECT
             : CPU_SCATTER_ROWS_SORTED;
}

pcops_status PCOPS_VARIANT(pcops_scatter_directly)(pcops_context* ctx,
                                                   const pcops_reduce_rows_args* a);

#endif
