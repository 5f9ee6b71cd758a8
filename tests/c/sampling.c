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
  const pcops_furthest_point_sample_args args = {
      batch, n, dims, samples, PCOPS_F32, points, {lengths, PCOPS_I32}, {starts, PCOPS_I32},
      2,     0, out};
  CHECK(pcops_furthest_point_sample(ctx, &args) == PCOPS_OK && take_fault(ctx) == 0);
  for (int64_t b = 0; b < batch; b++) {
    CHECK(out[b * samples] == starts[2 * b] && out[b * samples + 1] == starts[2 * b + 1]);
    check_row(points + b * n * dims, lengths[b], dims, out + b * samples, samples);
  }
  starts[1] = (int32_t)n;
  CHECK(pcops_furthest_point_sample(ctx, &args) == PCOPS_OK);
  CHECK(take_fault(ctx) == PCOPS_FAULT_START);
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
  test_matrix(ctx);
}
