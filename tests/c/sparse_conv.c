// Sparse convolution.
#include <string.h>

#include "harness.h"

enum { OFFSETS = 5, ROWS_IN = 1201, ROWS_OUT = 1003, IN = 19, OUT = 37, PAIRS = 3 * 701 };

// Small integers, so that every sum is exact in any order.
static float* random_integers(int64_t count) {
  float* values = ARRAY(float, count);
  for (int64_t i = 0; i < count; i++) values[i] = (float)(random_below(7) - 3);
  return values;
}

static float* zeros(int64_t count) { return memset(ARRAY(float, count), 0, count * sizeof(float)); }

static void check_equal(const float* actual, const float* expected, int64_t count) {
  for (int64_t i = 0; i < count; i++) CHECK(actual[i] == expected[i]);
}

static void check_products(pcops_context* ctx, pcops_neighbor_table map,
                           pcops_neighbor_table reverse) {
  const float *feats = random_integers(ROWS_IN * IN), *weight = random_integers(OFFSETS * IN * OUT);
  const float *grad = random_integers(ROWS_OUT * OUT), *bias = random_integers(OUT);
  float *out = zeros(ROWS_OUT * OUT), *grad_feats = zeros(ROWS_IN * IN);
  float* grad_weight = zeros(OFFSETS * IN * OUT);
  for (int entry = 0; entry < OFFSETS * ROWS_OUT; entry++) {
    for (int j = 0; map.table[entry] >= 0 && j < IN * OUT; j++) {
      const int x = map.table[entry] * IN + j / OUT, w = entry / ROWS_OUT * IN * OUT + j;
      const int y = entry % ROWS_OUT * OUT + j % OUT;
      out[y] += feats[x] * weight[w];
      grad_feats[x] += grad[y] * weight[w];
      grad_weight[w] += feats[x] * grad[y];
    }
  }
  for (int y = 0; y < ROWS_OUT * OUT; y++) {
    const float sum = out[y] + bias[y % OUT] + grad[y];
    out[y] = sum < 0 ? 0 : sum;
  }

  const pcops_sparse_conv_args forward = {.map = map,
                                          .channels_in = IN,
                                          .channels_out = OUT,
                                          .feats = feats,
                                          .weight = weight,
                                          .bias = bias,
                                          .residual = grad,
                                          .out = ARRAY(float, ROWS_OUT* OUT),
                                          .relu = true};
  CHECK(pcops_sparse_conv(ctx, &forward) == PCOPS_OK);
  check_equal(forward.out, out, ROWS_OUT * OUT);

  const pcops_sparse_conv_args adjoint = {.map = reverse,
                                          .channels_in = OUT,
                                          .channels_out = IN,
                                          .feats = grad,
                                          .weight = weight,
                                          .out = ARRAY(float, ROWS_IN* IN),
                                          .adjoint = true};
  CHECK(pcops_sparse_conv(ctx, &adjoint) == PCOPS_OK);
  check_equal(adjoint.out, grad_feats, ROWS_IN * IN);

  const pcops_sparse_weight_grad_args of_weight = {.map = map,
                                                   .channels_in = IN,
                                                   .channels_out = OUT,
                                                   .feats = feats,
                                                   .grad_out = grad,
                                                   .grad_weight = ARRAY(float, OFFSETS * IN * OUT)};
  CHECK(pcops_sparse_weight_grad(ctx, &of_weight) == PCOPS_OK);
  check_equal(of_weight.grad_weight, grad_weight, OFFSETS * IN * OUT);
}

void test_sparse_conv(pcops_context* ctx) {
  const int32_t counts[OFFSETS] = {701, 0, 701, 700, 1};
  int64_t* pairs = ARRAY(int64_t, 2 * PAIRS);
  // The steps share no factor with the sizes, so no row repeats within an offset.
  for (int64_t p = 0; p < PAIRS; p++)
    pairs[2 * p] = p * 7 % ROWS_IN, pairs[2 * p + 1] = p * 5 % ROWS_OUT;
  pcops_sparse_table_args list = {OFFSETS,
                                  ROWS_IN,
                                  ROWS_OUT,
                                  PAIRS,
                                  {pairs, PCOPS_I64},
                                  {counts, PCOPS_I32},
                                  false,
                                  ARRAY(int32_t, OFFSETS* ROWS_OUT)};
  CHECK(pcops_sparse_table(ctx, &list) == PCOPS_OK);
  const pcops_neighbor_table map = {OFFSETS, ROWS_IN, ROWS_OUT, list.table, false};
  const pcops_sparse_derive_args derive = {map, ARRAY(int32_t, OFFSETS* ROWS_IN)};
  CHECK(pcops_sparse_reverse(ctx, &derive) == PCOPS_OK);
  for (int64_t k = 0, p = 0; k < OFFSETS; k++) {
    for (const int64_t end = p + counts[k]; p < end; p++) {
      CHECK(map.table[k * ROWS_OUT + pairs[2 * p + 1]] == pairs[2 * p]);
      CHECK(derive.out[k * ROWS_IN + pairs[2 * p]] == pairs[2 * p + 1]);
    }
  }
  check_products(ctx, map, (pcops_neighbor_table){OFFSETS, ROWS_OUT, ROWS_IN, derive.out, false});
  CHECK(take_fault(ctx) == 0);

  pairs[3] = pairs[1];
  CHECK(pcops_sparse_table(ctx, &list) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_REPEATED_PAIR);
  pairs[3] = ROWS_OUT;
  CHECK(pcops_sparse_table(ctx, &list) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_PAIR);
  list.table[0] = ROWS_IN;
  CHECK(pcops_sparse_reverse(ctx, &derive) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_PAIR);
  list.pair_count--;
  CHECK(pcops_sparse_table(ctx, &list) == PCOPS_INVALID_ARGUMENT);
}
