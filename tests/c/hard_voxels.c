// Hard voxelization.
#include "pcops/hard_voxels.h"

#include "harness.h"

void test_hard_voxels(pcops_context* ctx) {
  enum { POINTS = 20011, VOXELS = 301, DEPTH = 7 };
  const float* points = random_floats(POINTS * 4);
  pcops_hard_voxels_args args = {.points = POINTS,
                                 .columns = 4,
                                 .max_voxels = VOXELS,
                                 .max_points = DEPTH,
                                 .axes = 3,
                                 .low = {0, 0, 0},
                                 .size = {0.125, 0.125, 0.125},
                                 .cells = {8, 7, 8},
                                 .dtype = PCOPS_F32,
                                 .data = points,
                                 .coords = ARRAY(int32_t, VOXELS * 3),
                                 .members = ARRAY(int32_t, VOXELS* DEPTH),
                                 .counts = ARRAY(int32_t, VOXELS),
                                 .inverse = ARRAY(int64_t, POINTS),
                                 .total = ARRAY(int32_t, 1)};
  CHECK(pcops_hard_voxels(ctx, &args) == PCOPS_OK && *args.total == VOXELS);
  for (int v = 0; v < VOXELS; v++) {
    const int32_t* members = args.members + v * DEPTH;
    CHECK(v == 0 || members[0] > members[-DEPTH]);
    for (int k = 0; k < DEPTH; k++) {
      CHECK((members[k] >= 0) == (k < args.counts[v]));
      if (members[k] < 0) continue;
      CHECK(args.inverse[members[k]] == v);
      for (int axis = 0; axis < 3; axis++) {
        CHECK((int32_t)(points[members[k] * 4 + axis] * 8) == args.coords[v * 3 + axis]);
      }
    }
  }

  args.columns = 2;
  CHECK(pcops_hard_voxels(ctx, &args) == PCOPS_INVALID_ARGUMENT && ctx->error);
}
