// Checks and dispatches the torchsparse operators.
#include "common/compat/torchsparse.h"

#include "api/compat/sizes.h"

PCOPS_DISPATCHER(run_torchsparse_weights, pcops_torchsparse_weights, pcops_torchsparse_weights_args)
PCOPS_DISPATCHER(run_torchsparse_regrid, pcops_torchsparse_regrid, pcops_torchsparse_regrid_args)
PCOPS_DISPATCHER(run_torchsparse_hash, pcops_torchsparse_hash, pcops_torchsparse_hash_args)
PCOPS_DISPATCHER(run_torchsparse_find, pcops_torchsparse_find, pcops_torchsparse_find_args)
PCOPS_DISPATCHER(run_torchsparse_count, pcops_torchsparse_count, pcops_torchsparse_bins_args)
PCOPS_DISPATCHER(run_torchsparse_inverse_counts, pcops_torchsparse_inverse_counts,
                 pcops_torchsparse_bins_args)
PCOPS_DISPATCHER(run_torchsparse_pairs, pcops_torchsparse_pairs, pcops_torchsparse_pairs_args)

pcops_status pcops_torchsparse_weights(pcops_context* ctx,
                                       const pcops_torchsparse_weights_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->columns));
  PCOPS_TRY(validate_real(ctx, args->dtype));
  PCOPS_REQUIRE(ctx, args->columns >= 3, "coords must have at least three columns");
  PCOPS_REQUIRE(ctx, args->scale > 0 && isfinite(args->scale), "scale must be positive and finite");
  return args->n == 0 ? PCOPS_OK : run_torchsparse_weights(ctx, args, args->dtype);
}

pcops_status pcops_torchsparse_regrid(pcops_context* ctx,
                                      const pcops_torchsparse_regrid_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->m));
  for (int axis = 0; axis < 3; axis++) {
    PCOPS_REQUIRE(ctx, args->size[axis] > 0 && args->stride[axis] > 0,
                  "size and stride must be positive");
  }
  PCOPS_REQUIRE(ctx,
                elements(args->size[0], args->size[1], args->size[2]) <= PCOPS_MAX_WINDOW_VOLUME,
                "the kernel must have at most 2^15 offsets");
  return args->m == 0 ? PCOPS_OK : run_torchsparse_regrid(ctx, args, PCOPS_I32);
}

pcops_status pcops_torchsparse_hash(pcops_context* ctx, const pcops_torchsparse_hash_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->k));
  return args->n == 0 || args->k == 0 ? PCOPS_OK : run_torchsparse_hash(ctx, args, PCOPS_I64);
}

pcops_status pcops_torchsparse_find(pcops_context* ctx, const pcops_torchsparse_find_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->m));
  return args->m == 0 ? PCOPS_OK : run_torchsparse_find(ctx, args, PCOPS_I64);
}

pcops_status pcops_torchsparse_count(pcops_context* ctx, const pcops_torchsparse_bins_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->bins));
  return run_torchsparse_count(ctx, args, PCOPS_I32);
}

pcops_status pcops_torchsparse_inverse_counts(pcops_context* ctx,
                                              const pcops_torchsparse_bins_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->bins));
  PCOPS_TRY(validate_real(ctx, args->dtype));
  return args->n == 0 ? PCOPS_OK : run_torchsparse_inverse_counts(ctx, args, args->dtype);
}

pcops_status pcops_torchsparse_pairs(pcops_context* ctx, const pcops_torchsparse_pairs_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, pcops_min(args->k, args->pairs)));
  return args->pairs == 0 ? PCOPS_OK : run_torchsparse_pairs(ctx, args, PCOPS_I32);
}
