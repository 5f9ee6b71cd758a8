// Checks and dispatches batch normalisation.
#include "pcops/batch_norm.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_batch_statistics, pcops_batch_statistics, pcops_batch_statistics_args)
PCOPS_DISPATCHER(run_batch_norm, pcops_batch_norm, pcops_batch_norm_args)
PCOPS_DISPATCHER(run_batch_norm_backward, pcops_batch_norm_backward, pcops_batch_norm_backward_args)

static pcops_status validate(pcops_context* ctx, int64_t rows, int64_t channels,
                             pcops_row_mask mask) {
  PCOPS_REQUIRE(ctx, rows >= 0, "rows must not be negative");
  PCOPS_REQUIRE(ctx, channels >= 0 && channels <= 1 << 20, "there must be at most 2^20 channels");
  PCOPS_REQUIRE(ctx, !mask.valid || mask.count, "valid must come with its count");
  return PCOPS_OK;
}

pcops_status pcops_batch_statistics(pcops_context* ctx, const pcops_batch_statistics_args* args) {
  PCOPS_TRY(validate(ctx, args->rows, args->channels, args->mask));
  if (args->channels == 0) return PCOPS_OK;
  PCOPS_REQUIRE(
      ctx,
      !args->running_mean.data == !args->batches && !args->running_variance.data == !args->batches,
      "running_mean, running_var and num_batches_tracked must be given together");
  return run_batch_statistics(ctx, args, args->dtype);
}

pcops_status pcops_batch_norm(pcops_context* ctx, const pcops_batch_norm_args* args) {
  PCOPS_TRY(validate(ctx, args->rows, args->channels, args->mask));
  PCOPS_REQUIRE(ctx, args->eps >= 0, "eps must not be negative");
  return args->rows == 0 || args->channels == 0 ? PCOPS_OK : run_batch_norm(ctx, args, args->dtype);
}

pcops_status pcops_batch_norm_backward(pcops_context* ctx,
                                       const pcops_batch_norm_backward_args* args) {
  const pcops_batch_norm_args* forward = &args->forward;
  PCOPS_TRY(validate(ctx, forward->rows, forward->channels, forward->mask));
  if (forward->channels == 0) return PCOPS_OK;
  PCOPS_REQUIRE(ctx, forward->rows == 0 || !forward->out == !args->grad_residual,
                "out and grad_residual must be given together");
  return run_batch_norm_backward(ctx, args, forward->dtype);
}
