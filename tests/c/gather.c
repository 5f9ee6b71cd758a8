// Gathering, interpolation and their gradients.
#include <string.h>

#include "harness.h"

enum { BATCH = 2 };

// Small integers, so that every sum is exact.
static float* random_integers(int64_t count) {
  float* values = ARRAY(float, count);
  for (int64_t i = 0; i < count; i++) values[i] = (float)(random_below(9) - 4);
  return values;
}

static float* zeros(int64_t count) { return memset(ARRAY(float, count), 0, count * sizeof(float)); }

static void check(pcops_context* ctx, pcops_status (*op)(pcops_context*, const pcops_gather_args*),
                  pcops_gather_args args, const float* expected, int64_t count) {
  float* out = args.out = ARRAY(float, count);
  CHECK(op(ctx, &args) == PCOPS_OK);
  // With nothing to write, no index is read.
  CHECK(take_fault(ctx) == (count > 0 ? PCOPS_FAULT_INDEX : 0));
  for (int64_t i = 0; i < count; i++) CHECK(out[i] == expected[i]);
}

static void check_shape(pcops_context* ctx, int64_t c, int64_t n, int64_t m, int64_t k) {
  const int64_t entries = BATCH * m * k;
  int32_t* idx = ARRAY(int32_t, entries);
  for (int64_t e = 0; e < entries; e++) idx[e] = (int32_t)random_below(n + 1) - 1;
  idx[0] = (int32_t)n;
  const float *features = random_integers(BATCH * c * n), *grad = random_integers(BATCH * c * m);
  const float* weight = k > 1 ? random_integers(entries) : NULL;

  float *gathered = zeros(BATCH * c * m), *sums = zeros(BATCH * c * n), *products = zeros(entries);
  for (int64_t e = 1; e < entries; e++) {
    for (int64_t channel = 0; idx[e] >= 0 && channel < c; channel++) {
      const int64_t row = e / (m * k) * c + channel;
      const int64_t point = row * n + idx[e], column = row * m + e / k % m;
      const float factor = weight ? weight[e] : 1;
      gathered[column] += factor * features[point];
      sums[point] += factor * grad[column];
      products[e] += grad[column] * features[point];
    }
  }

  pcops_gather_args args = {.batch = BATCH,
                            .channels = c,
                            .points = n,
                            .columns = m,
                            .neighbors = k,
                            .dtype = PCOPS_F32,
                            .idx = {idx, PCOPS_I32},
                            .weight = weight,
                            .features = features,
                            .grad = grad};
  check(ctx, pcops_gather, args, gathered, BATCH * c * m);
  check(ctx, pcops_gather_backward, args, sums, BATCH * c * n);
  check(ctx, pcops_gather_weight_backward, args, products, entries);

  args.points = (int64_t)INT32_MAX + 1;
  CHECK(pcops_gather(ctx, &args) == PCOPS_INVALID_ARGUMENT && ctx->error);
}

void test_gather(pcops_context* ctx) {
  for (int64_t k = 1; k <= 4; k++) {
    check_shape(ctx, 19, 101, 4999, k);
    check_shape(ctx, 5, 1003, 37, k);
    check_shape(ctx, 16, 40003, 203, k);
    check_shape(ctx, 1, 7, 70001, k);
    check_shape(ctx, 3, 0, 5, k);
  }
}
