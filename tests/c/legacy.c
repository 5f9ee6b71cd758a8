#include <math.h>

#include "harness.h"

// Every point but the first is at one place, so the second sample is decided by a tie.
static void check_sampling(pcops_context* ctx) {
  enum { BATCH = 13, N = 1301, M = 5 };
  float* points = ARRAY(float, BATCH * N * 3);
  for (int i = 0; i < BATCH * N * 3; i++) points[i] = i / 3 % N ? 1 : 0;
  int32_t* out = ARRAY(int32_t, BATCH* M);
  pcops_legacy_sample_args args = {BATCH, N, M, 512, true, PCOPS_F32, points, out};
  CHECK(pcops_legacy_sample(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < BATCH * M; i++) CHECK(out[i] == (i % M ? 512 : 0));
  args.threads = 1024;
  args.skip_origin = false;
  CHECK(pcops_legacy_sample(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < BATCH * M; i++) CHECK(out[i] == (i % M == 1 ? 1024 : 0));
  args.threads = 0;
  CHECK(pcops_legacy_sample(ctx, &args) == PCOPS_INVALID_ARGUMENT);
}

static void check_searches(pcops_context* ctx) {
  const float query[] = {0, 0, 0, 9, 0, 0}, points[] = {5, 0, 0, 2, 0, 0};
  const pcops_cloud_pairs pairs = {1, 3, PCOPS_F32, {2, query, {0}}, {2, points, {0}}};
  for (int keep = 0; keep < 2; keep++) {
    int32_t idx[] = {7, 7, 7, 7};
    const pcops_legacy_ball_query_args balls = {pairs, 2, 0, 3, false, keep, idx};
    CHECK(pcops_legacy_ball_query(ctx, &balls) == PCOPS_OK);
    for (int i = 0; i < 4; i++) CHECK(idx[i] == (i < 2 ? 1 : 7 * keep));
  }
  float dist2[4];
  int32_t nearest[4];
  const pcops_legacy_chamfer_args chamfer = {pairs, {dist2, dist2 + 2}, {nearest, nearest + 2}};
  CHECK(pcops_legacy_chamfer(ctx, &chamfer) == PCOPS_OK);
  for (int i = 0; i < 4; i++) CHECK(dist2[i] == (i % 3 ? 16 : 4) && nearest[i] == 1 - i % 2);
  const float distances[] = {2, 5, INFINITY, 4, 7, INFINITY};
  const int32_t indices[] = {1, 0, 0, 0, 1, 0};
  for (int transposed = 0; transposed < 2; transposed++) {
    float dist[6];
    int32_t idx[6];
    const pcops_legacy_knn_args knn = {pairs, 3, INFINITY, true, transposed, dist, PCOPS_I32, idx};
    CHECK(pcops_legacy_knn(ctx, &knn) == PCOPS_OK);
    for (int i = 0; i < 6; i++) {
      const int at = transposed ? i % 3 * 2 + i / 3 : i;
      CHECK(dist[at] == distances[i] && idx[at] == indices[i]);
    }
  }
}

static void check_weights(pcops_context* ctx) {
  const float point[] = {-1, 2, 4.5F, 7};
  const int32_t idx[] = {0, 0, 0, 0, -1, -1, 0, 0};
  float weights[8];
  const pcops_legacy_weigh_args args = {1, 4, 2, PCOPS_F32, point, {idx, PCOPS_I32}, weights};
  CHECK(pcops_legacy_weigh(ctx, &args) == PCOPS_OK);
  for (int k = 0; k < 8; k++) CHECK(fabsf(weights[k] - (k > 1 ? 0 : k ? 0.25F : 0.75F)) < 1e-6F);
}

static void check_regridding(pcops_context* ctx) {
  const int32_t voxels[] = {0, 0, 0, 0, 7, -1, 2, 3}, table[] = {0, 10, 0, 11, 0, 12, 0, 13};
  int64_t kept[] = {1};
  int32_t out[4], out_table[4];
  const pcops_legacy_regrid_args args = {2,     1,    {2, 3, 4}, {2, 1, 2}, voxels,
                                         table, kept, out,       out_table};
  CHECK(pcops_legacy_regrid(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
  CHECK(out[0] == -2 && out[1] == 6 && out[2] == 12 && out[3] == 7);
  CHECK(out_table[0] == 10 && out_table[1] == 12 && out_table[2] == 11 && out_table[3] == 13);
  kept[0] = 2;
  CHECK(pcops_legacy_regrid(ctx, &args) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
}

// Voxels on a line that ends at the largest int32, each looking for the next.
static void check_hashing(pcops_context* ctx) {
  enum { N = 20011 };
  int32_t* coords = ARRAY(int32_t, N * 4);
  for (int i = 0; i < N * 4; i++) coords[i] = i % 4 ? -3 : INT32_MAX - (N - 1) + i / 4;
  const int32_t offsets[] = {0, 0, 0, 1, 0, 0};
  int64_t* hashes = ARRAY(int64_t, 2 * N);
  const pcops_legacy_hash_args hash = {N, 2, coords, offsets, hashes};
  CHECK(pcops_legacy_hash(ctx, &hash) == PCOPS_OK);
  int64_t* found = ARRAY(int64_t, N);
  const pcops_legacy_find_args find = {N, N, hashes, NULL, hashes + N, found};
  CHECK(pcops_legacy_find(ctx, &find) == PCOPS_OK);
  for (int i = 0; i < N; i++) CHECK(found[i] == (i + 1 < N ? i + 1 : -1));
}

static void check_bins_and_pairs(pcops_context* ctx) {
  const int32_t idx[] = {2, -5, 2, 0, 3};
  int32_t counts[3];
  float shares[5];
  const pcops_legacy_bins_args bins = {5, 3, {idx, PCOPS_I32}, counts, PCOPS_F32, shares};
  CHECK(pcops_legacy_count(ctx, &bins) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
  CHECK(counts[0] == 1 && counts[1] == 0 && counts[2] == 2);
  CHECK(pcops_legacy_share(ctx, &bins) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
  CHECK(shares[0] == 0.5F && shares[1] == 0 && shares[3] == 1 && shares[4] == 0);

  const int32_t table[] = {5, 6, 7, 8}, offsets[] = {1, 2}, rows[] = {0, 1};
  int32_t out[4];
  const pcops_legacy_pairs_args pairs = {2, 2, 2, table, offsets, rows, out};
  CHECK(pcops_legacy_pairs(ctx, &pairs) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
  CHECK(out[0] == 7 && out[1] == 0 && out[2] == -1);
}

void test_legacy(pcops_context* ctx) {
  check_sampling(ctx);
  check_searches(ctx);
  check_weights(ctx);
  check_regridding(ctx);
  check_hashing(ctx);
  check_bins_and_pairs(ctx);
}
