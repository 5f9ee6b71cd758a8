// Checks and dispatches the steps of the drop-ins for packed clouds.
#include "pcops/compat/packed.h"

#include "api/compat/sizes.h"

PCOPS_DISPATCHER(run_pointops_thin, pcops_pointops_thin, pcops_pointops_thin_args)
PCOPS_DISPATCHER(run_list_edges, pcops_list_edges, pcops_list_edges_args)
PCOPS_DISPATCHER(run_voxel_query, pcops_voxel_query, pcops_voxel_query_args)

pcops_status pcops_pointops_thin(pcops_context* ctx, const pcops_pointops_thin_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->m));
  PCOPS_TRY(validate_sizes(ctx, args->width, args->k));
  return args->m == 0 || args->k == 0 ? PCOPS_OK : run_pointops_thin(ctx, args, PCOPS_F32);
}

pcops_status pcops_list_edges(pcops_context* ctx, const pcops_list_edges_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->k, args->m));
  PCOPS_REQUIRE(ctx, args->count >= 0 && args->most >= 0, "sizes must not be negative");
  return args->m == 0 ? PCOPS_OK : run_list_edges(ctx, args, PCOPS_I64);
}

pcops_status pcops_voxel_query(pcops_context* ctx, const pcops_voxel_query_args* args) {
  PCOPS_TRY(validate_sizes(ctx, args->n, args->m));
  PCOPS_TRY(validate_sizes(ctx, args->k, args->batch));
  for (int c = 0; c < 3; c++) {
    PCOPS_REQUIRE(ctx, args->shape[c] >= 0 && (uint64_t)args->reach[c] <= INT32_MAX,
                  "each range must be from 0 to 2^31 - 1");
  }
  PCOPS_REQUIRE(ctx, elements(args->shape[0], args->shape[1], args->shape[2]) <= INT32_MAX,
                "point_indices must have fewer than 2^31 cells for each cloud");
  PCOPS_REQUIRE(ctx, args->radius >= 0, "radius must not be negative or NaN");
  return args->m == 0 || args->k == 0 ? PCOPS_OK : run_voxel_query(ctx, args, PCOPS_F32);
}
