// Cross-checks two index maps.
//
// Variants: any
#include "pcops/crosscheck.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK = 1 << 15 };

typedef struct {
  pcops_crosscheck_args args;
  pcops_fault_flag fault;
} job;

static void check_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job local = *(const job*)state;  // a copy, which the stores below cannot alias
  const pcops_crosscheck_args* a = &local.args;
  for (int64_t b = begin / a->n; b * a->n < end; b++) {
    const int64_t row = b * a->n, stop = pcops_min(end - row, a->n);
    for (int64_t i = pcops_max(begin - row, 0); i < stop; i++) {
      const int64_t index = pcops_max(pcops_index_at(a->forward, row + i), -1);
      const int64_t j = pcops_checked_index(index, a->m, local.fault);
      a->out[row + i] = j >= 0 && pcops_index_at(a->backward, b * a->m + j) == i;
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_crosscheck)(pcops_context* ctx, const pcops_crosscheck_args* a) {
  job work = {*a, ctx->fault};
  pcops_parallel(ctx, a->batch * a->n, CHUNK, check_chunk, &work);
  return PCOPS_OK;
}
