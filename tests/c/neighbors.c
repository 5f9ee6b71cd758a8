// The neighbour searches.
#include <math.h>

#include "harness.h"

enum { BATCH = 2, M = 67, K = 5 };

// Small integers, so that every distance is exact and many tie.
static float* random_cloud(int64_t count) {
  float* cloud = ARRAY(float, count);
  for (int64_t i = 0; i < count; i++) cloud[i] = (float)random_below(9);
  cloud[count / 2] = NAN;
  return cloud;
}

// NaN unless both points count.
static float distance(const pcops_cloud_pairs* pairs, int64_t row, int64_t index) {
  const int64_t b = row / M, dim = pairs->dim;
  if (index >= ((const int32_t*)pairs->points.lengths.data)[b]) return NAN;
  const float* query = (const float*)pairs->query.data + row * dim;
  const float* point = (const float*)pairs->points.data + (b * pairs->points.size + index) * dim;
  float sum = 0;
  for (int64_t d = 0; d < dim; d++) sum += (query[d] - point[d]) * (query[d] - point[d]);
  return sum;
}

static void check_backward(pcops_context* ctx, const pcops_knn_args* knn) {
  const int64_t dim = knn->pairs.dim, size = BATCH * knn->pairs.points.size * dim;
  float *to_query = ARRAY(float, BATCH * M * dim), *to_points = ARRAY(float, size);
  const float grad[BATCH] = {1, -2};
  const pcops_knn_backward_args args = {
      knn->pairs, knn->k, {knn->idx, PCOPS_I64}, grad, true, true, to_query, to_points};
  CHECK(pcops_knn_backward(ctx, &args) == PCOPS_OK);
  // Moving both clouds together changes no distance.
  double sum = 0, magnitude = 0;
  for (int64_t i = 0; i < BATCH * M * dim; i++) sum += to_query[i];
  for (int64_t i = 0; i < size; i++) {
    sum += to_points[i];
    magnitude += fabsf(to_points[i]);
  }
  CHECK(sum == 0 && magnitude > 0);
}

static void check_knn(pcops_context* ctx, pcops_cloud_pairs pairs, int64_t k) {
  float* dist2 = ARRAY(float, BATCH * M * k);
  const pcops_knn_args args = {pairs, k, dist2, ARRAY(int64_t, BATCH * M * k)};
  CHECK(pcops_knn(ctx, &args) == PCOPS_OK);
  for (int64_t slot = 0; slot < BATCH * M * k; slot += 7) {
    const int64_t row = slot / k, index = args.idx[slot];
    int64_t nearer = 0;
    for (int64_t i = 0; i < pairs.points.size; i++) {
      const float d = distance(&pairs, row, i);
      nearer += d < dist2[slot] || (d == dist2[slot] && i < index);
    }
    CHECK(index < 0 ? nearer <= slot % k : nearer == slot % k);
    CHECK(dist2[slot] == (index < 0 ? INFINITY : distance(&pairs, row, index)));
  }
  if (k > K) check_backward(ctx, &args);
}

static void check_ball(pcops_context* ctx, pcops_cloud_pairs pairs, double radius) {
  const pcops_ball_query_args args = {pairs, K, 1, radius, false, ARRAY(int64_t, BATCH * M * K)};
  CHECK(pcops_ball_query(ctx, &args) == PCOPS_OK);
  for (int64_t row = 0; row < BATCH * M; row++) {
    int64_t slot = row * K;
    for (int64_t i = 0; i < pairs.points.size && slot < (row + 1) * K; i++) {
      const float d = distance(&pairs, row, i);
      if (d >= 1 && d < radius * radius) CHECK(args.idx[slot++] == i);
    }
    while (slot < (row + 1) * K) CHECK(args.idx[slot++] == -1);
  }
}

static void check_chamfer(pcops_context* ctx, pcops_cloud_pairs pairs) {
  float *result = ARRAY(float, BATCH), *weight = ARRAY(float, 2 * BATCH);
  const pcops_chamfer_args args = {
      pairs, result, {ARRAY(int64_t, BATCH* M), ARRAY(int64_t, BATCH* pairs.points.size)}, weight};
  CHECK(pcops_chamfer(ctx, &args) == PCOPS_OK);
  double expected = 0;
  for (int64_t row = 0; row < M; row++) {
    if (args.idx[0][row] >= 0) expected += weight[0] * distance(&pairs, row, args.idx[0][row]);
  }
  for (int64_t i = 0; i < pairs.points.size; i++) {
    if (args.idx[1][i] >= 0) expected += weight[BATCH] * distance(&pairs, args.idx[1][i], i);
  }
  CHECK(fabs(result[0] - expected) <= 1e-5 * expected);
}

// The same two pairs end to end, around a pair of empty clouds. Any `ptr` must be safe.
static void check_packed(pcops_context* ctx, pcops_cloud_pairs padded) {
  const int64_t n = padded.points.size, rows = BATCH * M;
  padded.points.lengths.data = NULL;
  const pcops_knn_args expected = {padded, K, ARRAY(float, rows* K), ARRAY(int64_t, rows* K)};
  CHECK(pcops_knn(ctx, &expected) == PCOPS_OK);

  const int32_t query_ptr[] = {0, M, M, 2 * M};
  const int64_t ptrs[][4] = {
      {0, n, n, 2 * n}, {0, 1, 1, 2 * n}, {0, 2 * n, 0, 2 * n}, {-9, 0, 1, 9 * n}};
  const int faults[] = {0, PCOPS_FAULT_MAX_POINTS, PCOPS_FAULT_PTR, PCOPS_FAULT_PTR};
  for (int i = 0; i < 4; i++) {
    pcops_cloud_pairs pairs = padded;
    pairs.batch = 3;
    pairs.query.ptr = (pcops_indices){query_ptr, PCOPS_I32};
    pairs.query.size = pairs.query.rows = rows;
    pairs.points.ptr = (pcops_indices){ptrs[i], PCOPS_I64};
    pairs.points.rows = 2 * n;
    const pcops_knn_args knn = {pairs, K, ARRAY(float, rows* K), ARRAY(int64_t, rows* K)};
    CHECK(pcops_knn(ctx, &knn) == PCOPS_OK && take_fault(ctx) == faults[i]);
    for (int64_t slot = 0; i == 0 && slot < rows * K; slot++) {
      const int64_t index = expected.idx[slot];
      CHECK(knn.idx[slot] == (index < 0 ? -1 : slot / K / M * n + index));
    }
    const pcops_ball_query_args ball = {pairs, K, 0, 2, false, ARRAY(int64_t, rows* K)};
    const pcops_chamfer_args chamfer = {
        pairs, ARRAY(float, 3), {ARRAY(int64_t, rows), ARRAY(int64_t, 2 * n)}, ARRAY(float, 6)};
    const pcops_knn_backward_args backward = {.pairs = pairs,
                                              .k = K,
                                              .idx = {knn.idx, PCOPS_I64},
                                              .grad = chamfer.distance,
                                              .grad_per_cloud = true,
                                              .grad_query = ARRAY(float, rows* pairs.dim),
                                              .grad_points = ARRAY(float, 2 * n * pairs.dim)};
    CHECK(pcops_ball_query(ctx, &ball) == PCOPS_OK && pcops_chamfer(ctx, &chamfer) == PCOPS_OK);
    CHECK(pcops_knn_backward(ctx, &backward) == PCOPS_OK && take_fault(ctx) == faults[i]);
  }
}

void test_neighbors(pcops_context* ctx) {
  for (int64_t dim = 2; dim <= 4; dim++) {
    for (int32_t n = 13; n < 1000; n *= 41) {
      int32_t lengths[BATCH] = {n, n / 3};
      const pcops_cloud_pairs pairs = {
          BATCH,
          dim,
          PCOPS_F32,
          {.size = M, .data = random_cloud(BATCH * M * dim)},
          {.size = n, .data = random_cloud(BATCH * n * dim), .lengths = {lengths, PCOPS_I32}}};
      for (int64_t k = 1; k < 100; k *= 8) check_knn(ctx, pairs, k);
      check_chamfer(ctx, pairs);
      check_ball(ctx, pairs, 1.25);
      check_ball(ctx, pairs, 9);
      CHECK(take_fault(ctx) == 0);
      check_packed(ctx, pairs);
    }
  }
}
