// The operators on pairs of images.
#include <math.h>

#include "harness.h"

enum { B = 2, C = 2, H = 35, W = 23, PIXELS = B * C * H * W };

static int clamped(int i, int n) { return i < 0 ? 0 : i < n ? i : n - 1; }

// Place `i` of the window at (y, x) in one plane.
static double in_window(const float* image, int plane, int y, int x, int k, int i) {
  return image[(plane * H + clamped(y + i / k - k / 2, H)) * W + clamped(x + i % k - k / 2, W)];
}

static double correlation(const float* left, const float* right, int plane, int y, int x, int d,
                          int k) {
  double a = 0, b = 0, aa = 0, bb = 0, ab = 0;
  for (int i = 0; i < k * k; i++) {
    const double l = in_window(left, plane, y, x, k, i),
                 r = in_window(right, plane, y, x - d, k, i);
    a += l, b += r, aa += l * l, bb += r * r, ab += l * r;
  }
  const double n = k * k;
  return (ab - a * b / n) / (sqrt((aa - a * a / n) * (bb - b * b / n)) + 1e-8);
}

// Neither op changes when a constant is added to both images, so their gradients sum to 0.
static void check_balanced(void* const* grads) {
  double sum = 0, size = 0;
  for (int i = 0; i < 2 * PIXELS; i++) {
    const double grad = ((const float*)grads[i % 2])[i / 2];
    sum += grad;
    size += fabs(grad);
  }
  CHECK(size > 0 && fabs(sum) < 1e-6 * size);
}

static void check_xcorrvol(pcops_context* ctx, const float* left, const float* right, int k) {
  enum { D = 27, VOXELS = B * D * H * W };
  float* volume = ARRAY(float, VOXELS);
  pcops_xcorrvol_args args = {B,         C,
                              H,         W,
                              D,         k,
                              PCOPS_F32, {left, right},
                              volume,    {ARRAY(float, PIXELS), ARRAY(float, PIXELS)}};
  CHECK(pcops_xcorrvol(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < VOXELS; i += 101) {
    double sum = 0;
    for (int c = 0; c < C; c++)
      sum += correlation(left, right, i / W / H / D * C + c, i / W % H, i % W, i / W / H % D, k);
    CHECK(fabs(volume[i] - sum) < 1e-5);
  }
  CHECK(pcops_xcorrvol_backward(ctx, &args) == PCOPS_OK);
  check_balanced(args.grads);
  args.block = 0;
  CHECK(pcops_xcorrvol(ctx, &args) == PCOPS_INVALID_ARGUMENT && ctx->error);
}

static double feature(const float* image, int kind, int plane, int y, int x, int k, int i) {
  const double pixel = in_window(image, plane, y, x, k, i),
               t = pixel - image[(plane * H + y) * W + x];
  return kind < PCOPS_PHOTOMETRIC_CENSUS_MSE ? pixel : 0.5 * (1 + t / sqrt(t * t + 0.1));
}

static void check_photometric(pcops_context* ctx, const float* estimate, const float* target,
                              int kind, int k) {
  float* loss = ARRAY(float, PIXELS / C);
  pcops_photometric_args args = {B,
                                 C,
                                 H,
                                 W,
                                 k,
                                 kind,
                                 0.1,
                                 PCOPS_F32,
                                 {estimate, target},
                                 loss,
                                 {ARRAY(float, PIXELS), ARRAY(float, PIXELS)}};
  CHECK(pcops_photometric(ctx, &args) == PCOPS_OK);
  for (int p = 0; p < PIXELS / C; p += 47) {
    double sum = 0;
    for (int i = 0; i < C * k * k; i++) {
      const int plane = p / W / H * C + i % C, y = p / W % H, x = p % W;
      const double gap = feature(estimate, kind, plane, y, x, k, i / C) -
                         feature(target, kind, plane, y, x, k, i / C);
      sum += kind % 2 ? fabs(gap) : gap * gap;
    }
    CHECK(fabs(loss[p] - sum / (k * k)) < 1e-5);
  }
  CHECK(pcops_photometric_backward(ctx, &args) == PCOPS_OK);
  check_balanced(args.grads);
  args.eps = 0;
  CHECK(pcops_photometric(ctx, &args) == PCOPS_INVALID_ARGUMENT && ctx->error);
}

// Each point is matched with itself, through a camera that is a pixel off.
static void check_proj_nn(pcops_context* ctx) {
  enum { POINTS = B * H * W };
  const float camera[9] = {1, 0, 1, 0, 1, -1, 0, 0, 1};
  float* xyz = ARRAY(float, 3 * POINTS);
  for (int i = 0; i < POINTS; i++) {
    const int column = i % W, row = i / W % H;
    xyz[3 * i] = (float)column;
    xyz[3 * i + 1] = (float)row;
    xyz[3 * i + 2] = i % 37 ? 1 : NAN;
  }
  int64_t* idx = ARRAY(int64_t, POINTS);
  const pcops_proj_nn_args args = {B, H, W, 3, false, false, PCOPS_F32, xyz, xyz, camera, idx};
  CHECK(pcops_proj_nn(ctx, &args) == PCOPS_OK);
  for (int i = 0; i < POINTS; i++) CHECK(idx[i] == (i % 37 ? i % (H * W) : -1));
}

void test_stereo(pcops_context* ctx) {
  const float *first = random_floats(PIXELS), *second = random_floats(PIXELS);
  const int blocks[] = {2, 5, 9, 18};
  for (int i = 0; i < 4; i++) {
    check_xcorrvol(ctx, first, second, blocks[i]);
    for (int kind = 0; kind < 4; kind++) check_photometric(ctx, first, second, kind, blocks[i]);
  }
  check_photometric(ctx, first, second, PCOPS_PHOTOMETRIC_SAD, 100);
  check_proj_nn(ctx);
}
