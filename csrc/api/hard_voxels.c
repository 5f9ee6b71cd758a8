// Checks and dispatches hard voxelization.
#include "pcops/hard_voxels.h"

#include "api/dispatch.h"

PCOPS_DISPATCHER(run_hard_voxels, pcops_hard_voxels, pcops_hard_voxels_args)

pcops_status pcops_hard_voxels(pcops_context* ctx, const pcops_hard_voxels_args* args) {
  PCOPS_REQUIRE(ctx, args->points >= 0 && args->points < 1 << 30,
                "there must be fewer than 2^30 points");
  PCOPS_REQUIRE(ctx, args->max_voxels >= 0 && args->max_voxels < INT32_MAX,
                "max_voxels must be from 0 to 2^31 - 2");
  PCOPS_REQUIRE(ctx, args->max_points > 0 && args->max_points <= INT32_MAX,
                "max_points must be from 1 to 2^31 - 1");
  PCOPS_REQUIRE(ctx, args->axes > 0 && args->axes <= PCOPS_GRID_AXES,
                "bounds must have one to four axes");
  PCOPS_REQUIRE(ctx, args->columns >= args->axes,
                "points must have a column for each axis of bounds");
  int64_t volume = 1;
  for (int axis = 0; axis < args->axes; axis++) {
    PCOPS_REQUIRE(ctx, args->size[axis] > 0, "voxel_size must be positive");
    PCOPS_REQUIRE(ctx, args->cells[axis] > 0, "bounds must span a voxel on each axis");
    PCOPS_REQUIRE(ctx, !__builtin_mul_overflow(volume, args->cells[axis], &volume),
                  "bounds must hold fewer than 2^63 voxels");
  }
  return run_hard_voxels(ctx, args, args->dtype);
}
