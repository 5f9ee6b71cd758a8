// Row reductions.
#include "harness.h"

enum { NAMED = 13, WIDTH = 3001, DEPTH = 3, CHANNELS = 19 };

static double total(const float* values, int count) {
  double sum = 0;
  for (int i = 0; i < count; i++) sum += values[i];
  return sum;
}

// Pools, then sends a gradient of ones back: each output that has a term hands on exactly one.
static void pool_and_unpool(pcops_context* ctx, const int32_t* table, bool scatter, bool largest) {
  const int rows_in = scatter ? WIDTH : NAMED, rows_out = scatter ? NAMED : WIDTH;
  float *out = ARRAY(float, rows_out* CHANNELS), *grad = ARRAY(float, rows_in* CHANNELS);
  pcops_reduce_rows_args args = {
      .rows_in = rows_in,
      .rows_out = rows_out,
      .channels = CHANNELS,
      .depth = DEPTH,
      .scatter = scatter,
      .mode = largest ? PCOPS_ROWS_MAX : PCOPS_ROWS_MEAN,
      .dtype = PCOPS_F32,
      .in = random_floats((int64_t)rows_in * CHANNELS),
      .table = {table, PCOPS_I32},
      .record = ARRAY(int32_t, largest ? rows_out * CHANNELS : rows_out),
      .out = out,
  };
  CHECK(pcops_reduce_rows(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < rows_out * CHANNELS; i++) {
    CHECK(out[i] >= -1 && out[i] <= 1);
    out[i] = 1;
  }
  args.rows_in = rows_out;
  args.rows_out = rows_in;
  args.scatter = !scatter;
  args.mode = largest ? PCOPS_ROWS_MAX_BACKWARD : PCOPS_ROWS_MEAN_BACKWARD;
  args.in = out;
  args.out = grad;
  CHECK(pcops_reduce_rows(ctx, &args) == PCOPS_OK);
  const double ratio = total(grad, rows_in * CHANNELS) / (rows_out * CHANNELS);
  CHECK(ratio > 0.9999 && ratio < 1.0001);
}

// Two outputs read rows 0, 1 and 1, 2; the reverse table lists each row's readers by offset.
static void unpool_through_the_reverse(pcops_context* ctx) {
  const int32_t table[] = {0, 1, 1, 2}, reverse[] = {0, 1, -1, -1, 0, 1};
  const float in[] = {1, 3, 2}, upstream[] = {10, 20};
  float out[2], grad[3];
  int32_t record[2];
  pcops_reduce_rows_args args = {
      .rows_in = 3,
      .rows_out = 2,
      .channels = 1,
      .depth = 2,
      .mode = PCOPS_ROWS_MAX,
      .dtype = PCOPS_F32,
      .in = in,
      .table = {table, PCOPS_I32},
      .record = record,
      .out = out,
  };
  CHECK(pcops_reduce_rows(ctx, &args) == PCOPS_OK && out[0] == 3 && out[1] == 3);
  args.rows_in = 2;
  args.rows_out = 3;
  args.mode = PCOPS_ROWS_MAX_REVERSED;
  args.in = upstream;
  args.table.data = reverse;
  args.out = grad;
  CHECK(pcops_reduce_rows(ctx, &args) == PCOPS_OK && grad[0] == 0 && grad[1] == 30 && grad[2] == 0);
}

void test_reduce_rows(pcops_context* ctx) {
  int32_t* table = ARRAY(int32_t, DEPTH* WIDTH);
  for (int e = 0; e < DEPTH * WIDTH; e++) {
    table[e] = e >= WIDTH && e % 3 == 0 ? -1 : (int32_t)random_below(NAMED);
  }
  for (int kind = 0; kind < 4; kind++) pool_and_unpool(ctx, table, kind & 1, kind & 2);
  unpool_through_the_reverse(ctx);
  CHECK(take_fault(ctx) == 0);

  table[WIDTH] = NAMED;
  pool_and_unpool(ctx, table, true, true);
  CHECK(take_fault(ctx) == PCOPS_FAULT_INDEX);
}
