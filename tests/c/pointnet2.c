// The PointNet++ and chamfer drop-ins.
#include <math.h>

#include "harness.h"
#include "pcops/compat/chamfer_ext.h"
#include "pcops/compat/pointnet2.h"

// Every point but the first is at one place, so the second sample is decided by a tie.
static void check_sampling(pcops_context* ctx) {
  enum { BATCH = 13, N = 1301, M = 5 };
  float* points = ARRAY(float, BATCH * N * 3);
  for (int i = 0; i < BATCH * N * 3; i++) points[i] = i / 3 % N ? 1 : 0;
  int32_t* out = ARRAY(int32_t, BATCH* M);
  pcops_pointnet2_sample_args args = {.batch = BATCH,
                                      .n = N,
                                      .m = M,
                                      .threads = 512,
                                      .skip_origin = true,
                                      .dtype = PCOPS_F32,
                                      .points = points,
                                      .out = out};
  CHECK(pcops_pointnet2_sample(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < BATCH * M; i++) CHECK(out[i] == (i % M ? 512 : 0));
  args.threads = 1024;
  args.skip_origin = false;
  CHECK(pcops_pointnet2_sample(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < BATCH * M; i++) CHECK(out[i] == (i % M == 1 ? 1024 : 0));
  args.threads = 0;
  CHECK(pcops_pointnet2_sample(ctx, &args) == PCOPS_INVALID_ARGUMENT);
}

static void check_searches(pcops_context* ctx) {
  const float query[] = {0, 0, 0, 9, 0, 0}, points[] = {5, 0, 0, 2, 0, 0};
  const pcops_cloud_pairs pairs = {
      1, 3, PCOPS_F32, {.size = 2, .data = query}, {.size = 2, .data = points}};
  for (int keep = 0; keep < 2; keep++) {
    int32_t idx[] = {7, 7, 7, 7};
    const pcops_pointnet2_ball_query_args balls = {pairs, 2, 0, 3, false, keep, idx};
    CHECK(pcops_pointnet2_ball_query(ctx, &balls) == PCOPS_OK);
    for (int i = 0; i < 4; i++) CHECK(idx[i] == (i < 2 ? 1 : 7 * keep));
  }
  float dist2[4];
  int32_t nearest[4];
  const pcops_chamfer_ext_forward_args chamfer = {
      pairs, {dist2, dist2 + 2}, {nearest, nearest + 2}};
  CHECK(pcops_chamfer_ext_forward(ctx, &chamfer) == PCOPS_OK);
  for (int i = 0; i < 4; i++) CHECK(dist2[i] == (i % 3 ? 16 : 4) && nearest[i] == 1 - i % 2);
  const float distances[] = {2, 5, INFINITY, 4, 7, INFINITY};
  const int32_t indices[] = {1, 0, 0, 0, 1, 0};
  for (int transposed = 0; transposed < 2; transposed++) {
    float dist[6];
    int32_t idx[6];
    const pcops_pointnet2_knn_args knn = {pairs,      3,    INFINITY,  true,
                                          transposed, dist, PCOPS_I32, idx};
    CHECK(pcops_pointnet2_knn(ctx, &knn) == PCOPS_OK);
    for (int i = 0; i < 6; i++) {
      const int at = transposed ? i % 3 * 2 + i / 3 : i;
      CHECK(dist[at] == distances[i] && idx[at] == indices[i]);
    }
  }
}

void test_pointnet2(pcops_context* ctx) {
  check_sampling(ctx);
  check_searches(ctx);
}
