// Furthest point sampling.
#include <math.h>

#include "harness.h"
#include "pcops/compat/mmcv.h"

static float squared_distance(const float* p, const float* q, int64_t dims) {
  float sum = 0;
  for (int64_t c = 0; c < dims; c++) {
    const int64_t axis = dims == 3 && c < 2 ? 1 - c : c;
    sum = fmaf(p[axis] - q[axis], p[axis] - q[axis], sum);
  }
  return sum;
}

// Past the two starts, each sample is the first of the furthest points.
static void check_row(const float* points, int64_t length, int64_t dims, const int64_t* row,
                      int64_t samples) {
  float* nearest = ARRAY(float, length);
  for (int64_t i = 0; i < length; i++) nearest[i] = isnan(points[i * dims]) ? -1 : INFINITY;
  for (int64_t m = 0; m < samples; m++) {
    int64_t best = 0;
    for (int64_t i = 0; i < length; i++) best = nearest[i] > nearest[best] ? i : best;
    CHECK(m < 2 || row[m] == (nearest[best] < 0 ? -1 : best));
    if (row[m] < 0) continue;
    nearest[row[m]] = -1;
    for (int64_t i = 0; i < length; i++) {
      const float d = squared_distance(points + i * dims, points + row[m] * dims, dims);
      if (d < nearest[i]) nearest[i] = d;
    }
  }
}

static void test_points(pcops_context* ctx, int64_t batch, int64_t n, int64_t dims,
                        int64_t samples) {
  float* points = random_floats(batch * n * dims);
  points[7 * dims] = NAN;
  const int32_t lengths[] = {(int32_t)n, 21};
  int32_t starts[] = {5, 3, 20, 0};
  int64_t* out = ARRAY(int64_t, batch* samples);
  const pcops_furthest_point_sample_args args = {.batch = batch,
                                                 .n = n,
                                                 .dims = dims,
                                                 .samples = samples,
                                                 .dtype = PCOPS_F32,
                                                 .points = points,
                                                 .lengths = {lengths, PCOPS_I32},
                                                 .starts = {starts, PCOPS_I32},
                                                 .start_count = 2,
                                                 .out = out};
  CHECK(pcops_furthest_point_sample(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
  for (int64_t b = 0; b < batch; b++) {
    CHECK(out[b * samples] == starts[2 * b] && out[b * samples + 1] == starts[2 * b + 1]);
    check_row(points + b * n * dims, lengths[b], dims, out + b * samples, samples);
  }
  starts[1] = (int32_t)n;
  CHECK(pcops_furthest_point_sample(ctx, &args) == PCOPS_OK);
  CHECK(take_fault(ctx) == PCOPS_FAULT_START);
}

static void test_packed(pcops_context* ctx, int32_t n, int64_t dims) {
  const float* points = random_floats((n + 40) * dims);
  int32_t ptr[] = {0, 40, 40, n + 40};
  const int64_t sample_ptr[] = {0, 45, 47, 247};
  int64_t* out = ARRAY(int64_t, 247);
  const pcops_furthest_point_sample_args args = {.batch = 3,
                                                 .n = n + 40,
                                                 .dims = dims,
                                                 .samples = 247,
                                                 .dtype = PCOPS_F32,
                                                 .points = points,
                                                 .out = out,
                                                 .rows = n + 40,
                                                 .ptr = {ptr, PCOPS_I32},
                                                 .sample_ptr = {sample_ptr, PCOPS_I64}};
  CHECK(pcops_furthest_point_sample(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
  check_row(points, 40, dims, out, 45);
  CHECK(out[45] == -1 && out[46] == -1 && out[47] == 40);
  for (int m = 47; m < 247; m++) out[m] -= 40;
  check_row(points + 40 * dims, n, dims, out + 47, 200);
  ptr[1] = 41;
  CHECK(pcops_furthest_point_sample(ctx, &args) == PCOPS_OK && take_fault(ctx) == PCOPS_FAULT_PTR);
}

static void test_matrix(pcops_context* ctx) {
  enum { N = 13 };
  double* dist = ARRAY(double, N* N);
  for (int i = 0; i < N * N; i++) dist[i] = fabs((double)(i % N) - floor((double)i / N));
  int64_t* out = ARRAY(int64_t, 4);
  const pcops_mmcv_sample_with_dist_args args = {1, N, 4, PCOPS_F64, dist, out};
  CHECK(pcops_mmcv_sample_with_dist(ctx, &args) == PCOPS_OK);
  CHECK(out[0] == 0 && out[1] == 12 && out[2] == 6 && out[3] == 9);
}

void test_sampling(pcops_context* ctx) {
  test_points(ctx, 2, 67, 3, 70);
  test_points(ctx, 2, 301, 5, 33);
  test_points(ctx, 2, 4099, 2, 301);
  test_points(ctx, 1, 70001, 3, 301);
  test_packed(ctx, 301, 5);
  test_packed(ctx, 40001, 3);
  test_matrix(ctx);
}
