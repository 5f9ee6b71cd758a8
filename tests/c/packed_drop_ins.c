// The steps of the drop-ins for packed clouds.
#include "pcops/compat/packed.h"

#include "harness.h"
#include "pcops/compat/pointnet2.h"

// On a line, at 0, 1, 2, 3 and 4.
static const float LINE[] = {0, 0, 0, 1, 0, 0, 2, 0, 0, 3, 0, 0, 4, 0, 0};

static void check_sampling(pcops_context* ctx) {
  const int32_t ptr[] = {0, 2, 2, 5}, sample_ptr[] = {0, 3, 4, 6}, expected[] = {0, 1, 0, -1, 2, 4};
  int32_t* out = ARRAY(int32_t, 6);
  for (int cluster = 0; cluster < 2; cluster++) {
    const pcops_pointnet2_sample_args args = {.batch = 3,
                                              .n = 5,
                                              .m = 6,
                                              .threads = 256,
                                              .dtype = PCOPS_F32,
                                              .points = LINE,
                                              .out = out,
                                              .ptr = {ptr, PCOPS_I32},
                                              .sample_ptr = {sample_ptr, PCOPS_I32},
                                              .cluster = cluster,
                                              .dims = 3};
    CHECK(pcops_pointnet2_sample(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
    for (int i = 0; i < 6; i++) CHECK(out[i] == expected[i]);
  }
}

static void check_thinning(pcops_context* ctx) {
  const int64_t candidates[] = {0, 1, 2, 3, 4, 1, 2, -1, -1, -1};
  int32_t* idx = ARRAY(int32_t, 4);
  float* dist2 = ARRAY(float, 4);
  pcops_pointops_thin_args args = {5, 2, 5, 2, 1.5, 9, false, LINE, LINE, candidates, idx, dist2};
  CHECK(pcops_pointops_thin(ctx, &args) == PCOPS_OK);
  CHECK(idx[0] == 0 && idx[1] == 2 && idx[2] == 1 && idx[3] == -1 && dist2[1] == 4);
  args.spread = true;
  CHECK(pcops_pointops_thin(ctx, &args) == PCOPS_OK);
  CHECK(idx[0] == 2 && idx[1] == 4 && idx[2] == 1 && dist2[1] == 16 && dist2[3] == 1e10F);
}

static void check_edges(pcops_context* ctx) {
  const int64_t table[] = {0, 1, 2, 1, -1, -1, 0, 1, 3}, expected[] = {0, 0, 2, 2, 1, 2, 0, 1};
  int64_t *ends = ARRAY(int64_t, 3), *edges = ARRAY(int64_t, 8);
  pcops_list_edges_args args = {3, 3, 4, 2, false, false, table, ends, NULL};
  CHECK(pcops_list_edges(ctx, &args) == PCOPS_OK && ends[0] == 2 && ends[1] == 0 && ends[2] == 2);
  ends[1] = 2;
  args.edges = edges;
  CHECK(pcops_list_edges(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < 8; i++) CHECK(edges[i] == expected[i]);
}

static void check_voxel_query(pcops_context* ctx) {
  const int32_t cells[] = {0, 0, 0, 0, 0, 9, 0, 1}, table[] = {0, -1, 2, 3, 4};
  int32_t* idx = ARRAY(int32_t, 6);
  const pcops_voxel_query_args args = {5, 2,    3,    1,     {1, 1, 5}, {1, 1, 3},
                                       2, LINE, LINE, cells, table,     idx};
  CHECK(pcops_voxel_query(ctx, &args) == PCOPS_OK);
  CHECK(idx[0] == 0 && idx[1] == 2 && idx[2] == 0 && idx[3] == -1);
}

static void check_clusters(pcops_context* ctx) {
  const int32_t labels[] = {0, 1, 1}, neighbors[] = {1, 0, 2, 1};
  int32_t spans[] = {0, 1, 1, 2, 3, 1};
  int32_t *members = ARRAY(int32_t, 3), *ptr = ARRAY(int32_t, 4);
  const pcops_pointgroup_cluster_args args = {3, 4, 2, labels, neighbors, spans, members, ptr};
  CHECK(pcops_pointgroup_cluster(ctx, &args) == PCOPS_OK);
  CHECK(members[0] == 1 && members[1] == 2 && ptr[0] == 0 && ptr[1] == 2 && ptr[2] == -1);
  spans[5] = 2;
  CHECK(pcops_pointgroup_cluster(ctx, &args) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
}

void test_packed_drop_ins(pcops_context* ctx) {
  check_sampling(ctx);
  check_thinning(ctx);
  check_edges(ctx);
  check_voxel_query(ctx);
  check_clusters(ctx);
}
