// The cylinder query.
#include "pcops/compat/graspnet.h"

#include "harness.h"

void test_graspnet(pcops_context* ctx) {
  enum { N = 131, K = 5 };
  float* points = random_floats((int64_t)N * 3);
  for (int64_t i = 0; i < N; i++) points[i * 3] = (float)i;
  const float queries[6] = {129, 0, 0, -9, 0, 0};
  const float rotations[18] = {1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 0, 1, 0, 0, 0, 1};
  int32_t* idx = ARRAY(int32_t, 2 * K);
  const pcops_graspnet_cylinders_args args = {1, N,      2,       K,         2,  -1.5F,
                                              3, points, queries, rotations, idx};
  CHECK(pcops_graspnet_cylinders(ctx, &args) == PCOPS_OK);
  const int32_t expected[2 * K] = {128, 129, 130, 128, 128};
  for (int i = 0; i < 2 * K; i++) CHECK(idx[i] == expected[i]);
}
