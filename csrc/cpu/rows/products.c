// The dot products of the rows that a table links.
//
// Variants: f32 f64 f16 bf16
#include "cpu/base/parallel.h"
#include "cpu/rows/channels.h"
#include "pcops/rows.h"

enum { CHUNK_ELEMENTS = 1 << 16 };

typedef struct {
  const pcops_row_products_args* a;
  pcops_fault_flag fault;
} job;

static void multiply_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job* work = state;
  const pcops_row_products_args a = *work->a;
  for (int64_t row = begin; row < end; row++) {
    const scalar* own = (const scalar*)a.own + row * a.channels;
    for (int64_t k = 0; k < a.depth; k++) {
      const int64_t entry = a.row_major ? row * a.depth + k : k * a.width + row;
      const int64_t source =
          pcops_checked_index(pcops_index_at(a.table, entry), a.rows, work->fault);
      vreal sum = {0};
      for (int64_t c = 0; source >= 0 && c < a.channels; c += LANES) {
        const scalar* named = (const scalar*)a.named + source * a.channels;
        sum = vmuladd(vwiden_up_to(own + c, a.channels - c),
                      vwiden_up_to(named + c, a.channels - c), sum);
      }
      ((real*)a.out)[entry] = vsum(sum);
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_row_products)(pcops_context* ctx,
                                               const pcops_row_products_args* a) {
  job work = {a, ctx->fault};
  pcops_parallel(ctx, a->width, CHUNK_ELEMENTS / (a->channels + 32) / a->depth, multiply_chunk,
                 &work);
  return PCOPS_OK;
}
