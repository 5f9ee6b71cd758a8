// Checks and dispatches row reductions.
#include "pcops/reduce_rows.h"

#include "api/dispatch.h"
#include "common/rows/reduce.h"
#include "pcops/rows.h"

PCOPS_DISPATCHER(run_reduce_rows, pcops_reduce_rows, pcops_reduce_rows_args)

pcops_status pcops_reduce_rows(pcops_context* ctx, const pcops_reduce_rows_args* args) {
  const int64_t width = args->scatter ? args->rows_in : args->rows_out;
  PCOPS_REQUIRE(ctx, args->rows_in >= 0 && args->rows_out >= 0 && args->channels >= 0,
                "sizes must not be negative");
  PCOPS_REQUIRE(ctx, args->rows_in < INT32_MAX && args->rows_out < INT32_MAX,
                "there must be fewer than 2^31 - 1 rows");
  PCOPS_REQUIRE(ctx, args->depth >= 0 && args->depth <= INT32_MAX / pcops_max(width, 1),
                "the table must have fewer than 2^31 entries");
  PCOPS_REQUIRE(ctx, args->channels <= INT32_MAX, "there must be fewer than 2^31 channels");
  PCOPS_REQUIRE(ctx, args->mode <= PCOPS_ROWS_MIN, "unknown mode");
  PCOPS_REQUIRE(ctx, args->mode != PCOPS_ROWS_MAX_REVERSED || (!args->scatter && !args->row_major),
                "a reversed table is for gathering, and is not row-major");
  PCOPS_REQUIRE(ctx, !args->weights || args->mode == PCOPS_ROWS_SUM, "only a sum takes weights");
  PCOPS_REQUIRE(ctx, !args->ptr.data || (args->scatter && args->depth == 1 && !args->table.data),
                "ptr stands for a scattering table of depth 1");
  if (args->dtype > PCOPS_BF16 &&
      (args->dtype != PCOPS_I64 || !args->scatter || args->weights || is_backward(args))) {
    return pcops_fail(ctx, PCOPS_INVALID_TYPE, "unsupported dtype");
  }
  if (args->ptr.data && (args->channels == 0 || args->rows_out == 0)) {
    const pcops_segment_index_args check = {args->rows_in, args->rows_out, args->ptr, args->partial,
                                            NULL};
    return pcops_segment_index(ctx, &check);
  }
  if (args->channels == 0 || (args->rows_out == 0 && width == 0)) return PCOPS_OK;
  return run_reduce_rows(ctx, args, args->dtype);
}
