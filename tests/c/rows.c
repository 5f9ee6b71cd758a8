// Gathering rows, their products, and segments.
#include "pcops/rows.h"

#include <math.h>

#include "harness.h"

enum { ROWS = 9001, SEGMENTS = 5, CHANNELS = 19 };

static const int32_t kSizes[SEGMENTS] = {3, 0, 8900, 97, 1};

static void gather_and_multiply(pcops_context* ctx, const int32_t* index) {
  const float *in = random_floats((int64_t)SEGMENTS * CHANNELS), *centres = random_floats(2);
  float *out = ARRAY(float, ROWS* CHANNELS), *products = ARRAY(float, ROWS);
  const pcops_gather_rows_args gather = {SEGMENTS,           ROWS, CHANNELS, PCOPS_F32, in,
                                         {index, PCOPS_I32}, out,  ROWS,     2,         centres};
  CHECK(pcops_gather_rows(ctx, &gather) == PCOPS_OK);
  const pcops_row_products_args multiply = {SEGMENTS,  ROWS, 1,   CHANNELS,           true,
                                            PCOPS_F32, in,   out, {index, PCOPS_I32}, products};
  CHECK(pcops_row_products(ctx, &multiply) == PCOPS_OK);
  for (int row = 0; row < ROWS; row++) {
    double product = 0;
    for (int c = 0; c < CHANNELS; c++) {
      const float named = in[index[row] * CHANNELS + c];
      CHECK(out[row * CHANNELS + c] == named - (c < 2 ? centres[c] : 0));
      product += named * out[row * CHANNELS + c];
    }
    CHECK(fabs(products[row] - product) < 1e-5);
  }
}

// Each segment's shares add up to 1, and their gradients to 0.
static void softmax(pcops_context* ctx, pcops_indices index, pcops_indices ptr, bool gradient) {
  float* out = ARRAY(float, ROWS* CHANNELS);
  const pcops_segment_softmax_args args = {
      ROWS,
      SEGMENTS,
      CHANNELS,
      PCOPS_F32,
      random_floats((int64_t)ROWS * CHANNELS),
      gradient ? random_floats((int64_t)ROWS * CHANNELS) : NULL,
      index,
      ptr,
      out};
  CHECK(pcops_segment_softmax(ctx, &args) == PCOPS_OK);
  for (int segment = 0, row = 0; segment < SEGMENTS; segment++) {
    double sum = 0;
    for (int i = 0; i < kSizes[segment]; i++) sum += out[++row * CHANNELS - 1];
    CHECK(fabs(sum - (!gradient && kSizes[segment] > 0)) < 1e-5);
  }
}

// The values fall with the row, so a segment's minimum is its last row.
static void minima(pcops_context* ctx, const int32_t* ptr, pcops_dtype dtype) {
  int64_t* integers = ARRAY(int64_t, ROWS);
  double* reals = ARRAY(double, ROWS);
  for (int row = 0; row < ROWS; row++) integers[row] = -row, reals[row] = -row;
  const pcops_reduce_rows_args args = {
      .rows_in = ROWS,
      .rows_out = SEGMENTS,
      .channels = 1,
      .depth = 1,
      .scatter = true,
      .mode = PCOPS_ROWS_MIN,
      .dtype = dtype,
      .in = dtype == PCOPS_I64 ? (void*)integers : reals,
      .record = ARRAY(int32_t, SEGMENTS),
      .out = ARRAY(int64_t, SEGMENTS),
      .ptr = {ptr, PCOPS_I32},
  };
  CHECK(pcops_reduce_rows(ctx, &args) == PCOPS_OK);
  CHECK(args.record[0] == 2 && args.record[1] == -1);
  CHECK(ptr[3] < 0 ? take_fault(ctx) == PCOPS_FAULT_PTR : args.record[2] == ptr[3] - 1);
}

void test_rows(pcops_context* ctx) {
  int32_t *ptr = ARRAY(int32_t, SEGMENTS + 1), *index = ARRAY(int32_t, ROWS);
  ptr[0] = 0;
  for (int i = 0; i < SEGMENTS; i++) ptr[i + 1] = ptr[i] + kSizes[i];
  const pcops_segment_index_args expand = {ROWS, SEGMENTS, {ptr, PCOPS_I32}, false, index};
  CHECK(pcops_segment_index(ctx, &expand) == PCOPS_OK);
  for (int row = 0; row < ROWS; row++) CHECK(ptr[index[row]] <= row && row < ptr[index[row] + 1]);

  gather_and_multiply(ctx, index);
  const pcops_indices none = {NULL, PCOPS_I32};
  softmax(ctx, (pcops_indices){index, PCOPS_I32}, none, false);
  softmax(ctx, none, expand.ptr, true);
  minima(ctx, ptr, PCOPS_I64);
  minima(ctx, ptr, PCOPS_F64);
  CHECK(take_fault(ctx) == 0);

  ptr[3] = -5;
  minima(ctx, ptr, PCOPS_I64);
  minima(ctx, ptr, PCOPS_F64);
  CHECK(pcops_segment_index(ctx, &expand) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_PTR);
}
