#include "harness.h"

static int tie_key(int k, int bits) {
  int reversed = 0;
  for (int bit = 0; bit < bits; bit++) reversed |= (k >> bit & 1) << (bits - 1 - bit);
  return reversed << 16 | k;
}

static void check_sampling(pcops_context* ctx) {
  enum { BATCH = 13, N = 1301, M = 5 };
  float* points = ARRAY(float, BATCH * N * 3);
  for (int i = 0; i < BATCH * N * 3; i++) points[i] = (float)(i / 3 % N);
  float* ranked = ARRAY(float, BATCH * N * 3);
  int64_t* picks = ARRAY(int64_t, BATCH* M);
  for (int i = 0; i < BATCH * M; i++) picks[i] = i % M < 3 ? i % M * 600 : -1;
  int32_t* out = ARRAY(int32_t, BATCH* M);
  pcops_legacy_fps_args args = {BATCH, N, M, 512, true, PCOPS_F32, points, ranked, picks, out};
  CHECK(pcops_legacy_rank(ctx, &args) == PCOPS_OK);
  for (int i = 1; i < BATCH * N; i++) {
    CHECK(i % N == 0 || tie_key((int)ranked[3 * i - 3], 9) < tie_key((int)ranked[3 * i], 9));
  }
  // Point 0 is at the origin, so the next in rank is the one that repeats.
  CHECK(pcops_legacy_unrank(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < BATCH * M; i++) {
    CHECK(out[i] == (i % M < 3 ? (int)ranked[3 * picks[i]] : 512));
  }
  args.threads = 0;
  CHECK(pcops_legacy_rank(ctx, &args) == PCOPS_INVALID_ARGUMENT);
}

static void check_padding(pcops_context* ctx) {
  const int64_t in[] = {4, 7, -1, -1, -1, -1};
  const int32_t expected[][6] = {{4, 7, 0, 0, 0, 0}, {4, 7, 4, 0, 0, 0}, {4, 7, 4, 9, 9, 9}};
  for (int padding = PCOPS_PAD_ZERO; padding <= PCOPS_PAD_FIRST_OR_KEEP; padding++) {
    int32_t out[] = {9, 9, 9, 9, 9, 9};
    const pcops_legacy_pad_args args = {2, 3, (pcops_padding)padding, in, out};
    CHECK(pcops_legacy_pad(ctx, &args) == PCOPS_OK);
    for (int i = 0; i < 6; i++) CHECK(out[i] == expected[padding][i]);
  }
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
  check_padding(ctx);
  check_hashing(ctx);
  check_bins_and_pairs(ctx);
}
