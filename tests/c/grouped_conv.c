// Grouped convolution and its weight gradient.
#include "harness.h"

enum { OFFSETS = 3, ROWS_IN = 50, ROWS_OUT = 2500 };

static float* small_integers(int count) {
  float* values = ARRAY(float, count);
  for (int i = 0; i < count; i++) values[i] = (float)random_below(5) - 2;
  return values;
}

static void check_groups(pcops_context* ctx, const int32_t* table, int groups, int in, int out) {
  const int channels = groups * out, weights = OFFSETS * in * channels;
  const float *feats = small_integers(ROWS_IN * groups * in), *weight = small_integers(weights);
  const float* grad = small_integers(ROWS_OUT * channels);
  float *result = ARRAY(float, ROWS_OUT* channels), *grad_weight = ARRAY(float, weights);
  const pcops_grouped_layer layer = {
      {OFFSETS, ROWS_IN, ROWS_OUT, table, false}, groups, in, out, PCOPS_F32, feats};
  const pcops_grouped_conv_args forward = {layer, weight, NULL, NULL, result, false};
  const pcops_grouped_weight_grad_args backward = {layer, grad, grad_weight};
  CHECK(pcops_grouped_conv(ctx, &forward) == PCOPS_OK);
  CHECK(pcops_grouped_weight_grad(ctx, &backward) == PCOPS_OK && take_fault(ctx) == 0);
  for (int at = 0; at < ROWS_OUT * channels; at++) {
    const int c = at % channels;
    for (int line = 0; line < OFFSETS * in; line++) {
      const int row = table[line / in * ROWS_OUT + at / channels];
      const float x = row < 0 ? 0 : feats[(row * groups + c / out) * in + line % in];
      result[at] -= x * weight[line * channels + c];
      grad_weight[line * channels + c] -= x * grad[at];
    }
    CHECK(result[at] == 0);
  }
  for (int at = 0; at < weights; at++) CHECK(grad_weight[at] == 0);
}

void test_grouped_conv(pcops_context* ctx) {
  int32_t* table = ARRAY(int32_t, OFFSETS* ROWS_OUT);
  for (int at = 0; at < OFFSETS * ROWS_OUT; at++)
    table[at] = (int32_t)random_below(ROWS_IN + 1) - 1;
  check_groups(ctx, table, 83, 1, 1);
  check_groups(ctx, table, 7, 2, 3);
}
