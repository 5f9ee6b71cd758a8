// Checks and dispatches row reductions.
#include "pcops/reduce_rows.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_reduce_rows, pcops_reduce_rows, pcops_reduce_rows_args)

pcops_status pcops_reduce_rows(pcops_context* ctx, const pcops_reduce_rows_args* args) {
  const int64_t width = args->scatter ? args->rows_in : args->rows_out;
  PCOPS_REQUIRE(ctx, args->rows_in >= 0 && args->rows_out >= 0 && args->channels >= 0,
                "sizes must not be negative");
  PCOPS_REQUIRE(ctx, args->rows_in < INT32_MAX && args->rows_out < INT32_MAX,
                "there must be fewer than 2^31 - 1 rows");
  PCOPS_REQUIRE(ctx, args->depth >= 0 && args->depth <= INT32_MAX / pcops_max(width, 1),
                "the table must have fewer than 2^31 entries");
  PCOPS_REQUIRE(ctx, args->mode <= PCOPS_ROWS_MAX_REVERSED, "unknown mode");
  PCOPS_REQUIRE(ctx, args->mode != PCOPS_ROWS_MAX_REVERSED || !args->scatter,
                "a reversed table is for gathering");
  PCOPS_REQUIRE(ctx, !args->weights || args->mode == PCOPS_ROWS_SUM, "only a sum takes weights");
  if (args->channels == 0 || (args->rows_out == 0 && width == 0)) return PCOPS_OK;
  return run_reduce_rows(ctx, args, args->dtype);
}
