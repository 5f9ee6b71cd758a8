// Checks and dispatches the moves between points and voxels.
#include "pcops/voxel_points.h"

#include <math.h>

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_voxel_cells, pcops_voxel_cells, pcops_voxel_cells_args)
PCOPS_DISPATCHER(run_voxel_weights, pcops_voxel_weights, pcops_voxel_weights_args)

static pcops_status validate(pcops_context* ctx, const pcops_grid_points* grid) {
  if (grid->dtype != PCOPS_F32 && grid->dtype != PCOPS_F64) {
    return pcops_fail(ctx, PCOPS_INVALID_TYPE, "points must be float32 or float64");
  }
  PCOPS_REQUIRE(ctx, grid->count >= 0, "count must not be negative");
  for (int i = 0; i < 3; i++) {
    PCOPS_REQUIRE(ctx, grid->size[i] > 0 && isfinite(grid->size[i]),
                  "voxel_size must be positive and finite");
    PCOPS_REQUIRE(ctx, grid->stride[i] > 0 && isfinite(grid->stride[i]),
                  "stride must be positive and finite");
  }
  return PCOPS_OK;
}

pcops_status pcops_voxel_cells(pcops_context* ctx, const pcops_voxel_cells_args* args) {
  PCOPS_TRY(validate(ctx, &args->grid));
  return args->grid.count == 0 ? PCOPS_OK : run_voxel_cells(ctx, args, args->grid.dtype);
}

pcops_status pcops_voxel_weights(pcops_context* ctx, const pcops_voxel_weights_args* args) {
  PCOPS_TRY(validate(ctx, &args->grid));
  return args->grid.count == 0 ? PCOPS_OK : run_voxel_weights(ctx, args, args->grid.dtype);
}
