// The torchsparse drop-in's operators.
#include <math.h>

#include "harness.h"
#include "pcops/compat/torchsparse.h"

static void check_weights(pcops_context* ctx) {
  const float point[] = {-1, 2, 4.5F, 7};
  const int32_t idx[] = {0, 0, 0, 0, -1, -1, 0, 0};
  float weights[8];
  const pcops_torchsparse_weights_args args = {1,      4, 2, PCOPS_F32, point, {idx, PCOPS_I32},
                                               weights};
  CHECK(pcops_torchsparse_weights(ctx, &args) == PCOPS_OK);
  for (int k = 0; k < 8; k++) CHECK(fabsf(weights[k] - (k > 1 ? 0 : k ? 0.25F : 0.75F)) < 1e-6F);
}

static void check_regridding(pcops_context* ctx) {
  const int32_t voxels[] = {0, 0, 0, 0, 7, -1, 2, 3}, table[] = {0, 10, 0, 11, 0, 12, 0, 13};
  int64_t kept[] = {1};
  int32_t out[4], out_table[4];
  const pcops_torchsparse_regrid_args args = {2,     1,    {2, 3, 4}, {2, 1, 2}, voxels,
                                              table, kept, out,       out_table};
  CHECK(pcops_torchsparse_regrid(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
  CHECK(out[0] == -2 && out[1] == 6 && out[2] == 12 && out[3] == 7);
  CHECK(out_table[0] == 10 && out_table[1] == 12 && out_table[2] == 11 && out_table[3] == 13);
  kept[0] = 2;
  CHECK(pcops_torchsparse_regrid(ctx, &args) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
}

// Voxels on a line that ends at the largest int32, each looking for the next.
static void check_hashing(pcops_context* ctx) {
  enum { N = 20011 };
  int32_t* coords = ARRAY(int32_t, N * 4);
  for (int i = 0; i < N * 4; i++) coords[i] = i % 4 ? -3 : INT32_MAX - (N - 1) + i / 4;
  const int32_t offsets[] = {0, 0, 0, 1, 0, 0};
  int64_t* hashes = ARRAY(int64_t, 2 * N);
  const pcops_torchsparse_hash_args hash = {N, 2, coords, offsets, hashes};
  CHECK(pcops_torchsparse_hash(ctx, &hash) == PCOPS_OK);
  int64_t* found = ARRAY(int64_t, N);
  const pcops_torchsparse_find_args find = {N, N, hashes, NULL, hashes + N, found};
  CHECK(pcops_torchsparse_find(ctx, &find) == PCOPS_OK);
  for (int i = 0; i < N; i++) CHECK(found[i] == (i + 1 < N ? i + 1 : -1));
}

static void check_bins_and_pairs(pcops_context* ctx) {
  const int32_t idx[] = {2, -5, 2, 0, 3};
  int32_t counts[3];
  float inverses[5];
  const pcops_torchsparse_bins_args bins = {5, 3, {idx, PCOPS_I32}, counts, PCOPS_F32, inverses};
  CHECK(pcops_torchsparse_count(ctx, &bins) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
  CHECK(counts[0] == 1 && counts[1] == 0 && counts[2] == 2);
  CHECK(pcops_torchsparse_inverse_counts(ctx, &bins) == PCOPS_OK &&
        take_fault(ctx) == PCOPS_FAULT_INDEX);
  CHECK(inverses[0] == 0.5F && inverses[1] == 0 && inverses[3] == 1 && inverses[4] == 0);

  const int32_t table[] = {5, 6, 7, 8}, offsets[] = {1, 2}, rows[] = {0, 1};
  int32_t out[4];
  const pcops_torchsparse_pairs_args pairs = {2, 2, 2, table, offsets, rows, out};
  CHECK(pcops_torchsparse_pairs(ctx, &pairs) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_INDEX);
  CHECK(out[0] == 7 && out[1] == 0 && out[2] == -1);
}

void test_torchsparse(pcops_context* ctx) {
  check_weights(ctx);
  check_regridding(ctx);
  check_hashing(ctx);
  check_bins_and_pairs(ctx);
}
