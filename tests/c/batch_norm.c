// Batch normalisation.
#include "harness.h"

enum { ROWS = 1031, CHANNELS = 19, COUNT = ROWS * CHANNELS };

static bool near(double a, double b) { return a - b < 1e-3 && b - a < 1e-3; }

static double column_mean(const float* a, const float* b, int c) {
  double sum = 0;
  for (int i = c; i < COUNT; i += CHANNELS) sum += b ? a[i] * b[i] : a[i];
  return sum / ROWS;
}

void test_batch_norm(pcops_context* ctx) {
  const float* in = random_floats(COUNT);
  float *mean = ARRAY(float, CHANNELS), *variance = ARRAY(float, CHANNELS);
  float* running_mean = random_floats(CHANNELS);
  int64_t batches = 0;
  const pcops_batch_statistics_args statistics = {ROWS,
                                                  CHANNELS,
                                                  PCOPS_F32,
                                                  in,
                                                  mean,
                                                  variance,
                                                  {running_mean, PCOPS_F32},
                                                  {random_floats(CHANNELS), PCOPS_F32},
                                                  &batches,
                                                  -1,
                                                  {NULL, NULL}};
  CHECK(pcops_batch_statistics(ctx, &statistics) == PCOPS_OK && batches == 1);

  float* out = ARRAY(float, COUNT);
  pcops_batch_norm_args forward = {.rows = ROWS,
                                   .channels = CHANNELS,
                                   .dtype = PCOPS_F32,
                                   .mean = {mean, PCOPS_F32},
                                   .variance = {variance, PCOPS_F32},
                                   .in = in,
                                   .out = out};
  CHECK(pcops_batch_norm(ctx, &forward) == PCOPS_OK);
  for (int c = 0; c < CHANNELS; c++) {
    CHECK(near(running_mean[c], column_mean(in, NULL, c)));
    CHECK(near(column_mean(out, NULL, c), 0) && near(column_mean(out, out, c), 1));
  }

  forward.residual = random_floats(COUNT);
  forward.relu = true;
  CHECK(pcops_batch_norm(ctx, &forward) == PCOPS_OK);
  const float* grad = random_floats(COUNT);
  float *grad_in = ARRAY(float, COUNT), *grad_residual = ARRAY(float, COUNT);
  const pcops_batch_norm_backward_args backward = {
      forward, true, grad, grad_in, grad_residual, ARRAY(float, CHANNELS), ARRAY(float, CHANNELS)};
  CHECK(pcops_batch_norm_backward(ctx, &backward) == PCOPS_OK);
  for (int i = 0; i < COUNT; i++) CHECK(grad_residual[i] == (out[i] > 0 ? grad[i] : 0));
  // Neither shifting nor scaling a channel changes the output.
  for (int c = 0; c < CHANNELS; c++) {
    CHECK(near(column_mean(grad_in, NULL, c), 0) && near(column_mean(grad_in, in, c), 0));
  }
}
