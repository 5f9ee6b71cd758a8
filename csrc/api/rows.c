// Checks and dispatches the gathering of rows, their products, and segments.
#include "pcops/rows.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_gather_rows, pcops_gather_rows, pcops_gather_rows_args)
PCOPS_DISPATCHER(run_row_products, pcops_row_products, pcops_row_products_args)
PCOPS_DISPATCHER(run_segment_index, pcops_segment_index, pcops_segment_index_args)
PCOPS_DISPATCHER(run_segment_softmax, pcops_segment_softmax, pcops_segment_softmax_args)

static pcops_status validate(pcops_context* ctx, int64_t rows, int64_t others, int64_t channels) {
  PCOPS_REQUIRE(ctx, rows >= 0 && others >= 0 && channels >= 0, "sizes must not be negative");
  PCOPS_REQUIRE(ctx, rows < INT32_MAX && others < INT32_MAX,
                "there must be fewer than 2^31 - 1 rows");
  PCOPS_REQUIRE(ctx, channels <= 1 << 27, "there must be at most 2^27 channels");
  return PCOPS_OK;
}

pcops_status pcops_gather_rows(pcops_context* ctx, const pcops_gather_rows_args* args) {
  PCOPS_TRY(validate(ctx, args->rows_in, args->rows_out, args->channels));
  if (args->rows_out == 0 || args->channels == 0) return PCOPS_OK;
  if (args->centres) {
    if (args->dtype > PCOPS_F64)
      return pcops_fail(ctx, PCOPS_INVALID_TYPE, "centres need float32 or float64");
    PCOPS_REQUIRE(ctx, args->group > 0 && args->rows_out % args->group == 0,
                  "each centre must have the same number of rows");
    PCOPS_REQUIRE(ctx, args->centre_channels >= 0 && args->centre_channels <= args->channels,
                  "centres must have no more channels than feats");
  }
  return run_gather_rows(ctx, args, args->dtype);
}

pcops_status pcops_row_products(pcops_context* ctx, const pcops_row_products_args* args) {
  PCOPS_TRY(validate(ctx, args->rows, args->width, args->channels));
  PCOPS_REQUIRE(ctx, args->depth >= 0 && args->depth <= INT32_MAX / pcops_max(args->width, 1),
                "the table must have fewer than 2^31 entries");
  return args->depth * args->width == 0 ? PCOPS_OK : run_row_products(ctx, args, args->dtype);
}

pcops_status pcops_segment_index(pcops_context* ctx, const pcops_segment_index_args* args) {
  PCOPS_TRY(validate(ctx, args->rows, args->segments, 0));
  PCOPS_REQUIRE(ctx, args->ptr.data, "ptr must have at least one element");
  return run_segment_index(ctx, args, PCOPS_I32);
}

pcops_status pcops_segment_softmax(pcops_context* ctx, const pcops_segment_softmax_args* args) {
  PCOPS_TRY(validate(ctx, args->rows, args->segments, args->channels));
  PCOPS_REQUIRE(ctx, !args->index.data || !args->ptr.data, "give index or ptr, not both");
  // The kernels need each row's segment, and take `ptr` beside it only to skip their sort.
  pcops_segment_softmax_args both = *args;
  if (args->ptr.data) {
    pcops_segment_index_args expand = {args->rows, args->segments, args->ptr, false, NULL};
    PCOPS_TRY_ALLOCATE(ctx, expand.out, args->rows);
    PCOPS_TRY(pcops_segment_index(ctx, &expand));
    both.index = (pcops_indices){expand.out, PCOPS_I32};
  }
  if (args->rows == 0 || args->channels == 0) return PCOPS_OK;
  return run_segment_softmax(ctx, &both, args->dtype);
}
