// Extrusion.
#include "harness.h"

void test_extrude(pcops_context* ctx) {
  enum { PIXELS = 20011, DEPTH = 37 };
  const float* labels = random_floats(PIXELS);
  int16_t* heights = ARRAY(int16_t, PIXELS);
  for (int p = 0; p < PIXELS; p++) heights[p] = (int16_t)(random_below(DEPTH + 6) - 3);
  float* volume = ARRAY(float, PIXELS* DEPTH);
  pcops_extrude_args args = {PIXELS, DEPTH, PCOPS_F32, PCOPS_I16, labels, heights, volume};
  CHECK(pcops_extrude(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < PIXELS * DEPTH; i++) {
    CHECK(volume[i] == (i % DEPTH <= heights[i / DEPTH] ? labels[i / DEPTH] : 0));
    volume[i] = 1;
  }

  float* sums = ARRAY(float, PIXELS);
  args.in = volume;
  args.out = sums;
  CHECK(pcops_extrude_backward(ctx, &args) == PCOPS_OK);
  for (int p = 0; p < PIXELS; p++) {
    CHECK(sums[p] == (heights[p] < 0 ? 0 : heights[p] < DEPTH ? heights[p] + 1 : DEPTH));
  }

  args.depth = -1;
  CHECK(pcops_extrude(ctx, &args) == PCOPS_INVALID_ARGUMENT && ctx->error);
}
