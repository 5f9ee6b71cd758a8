// Neighbouring points mostly project to neighbouring pixels, so a block copies the box around its
// patches to shared memory and searches there. Scattered patches are searched where they lie.
#include "common/stereo/proj_nn.h"

#include <cuda_pipeline_primitives.h>

#include <climits>

#include "common/distance.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

constexpr int kWarps = 4, kPoints = 4;  // a warp has kPoints rows of 32 points
constexpr int kTileRows = kWarps * kPoints, kThreads = 32 * kWarps;
constexpr int kBoxRows = 30, kBoxPitch = 160, kBoxColumns = kBoxPitch / 3;
constexpr int kPlaces = 64;  // search_box numbers a patch's places with this many to a row
constexpr int kMaxImages = 65535;

// The least and the greatest corner of a block's patches: (x, y) and (z, w).
__device__ int4 bound_corners(int4 of_thread) {
  __shared__ int4 of_warps[kWarps];
  const auto over_warp = [](int4 own) {
    return int4{reduce_min(own.x), reduce_min(own.y), reduce_max(own.z), reduce_max(own.w)};
  };
  const int4 own = over_warp(of_thread);
  if (threadIdx.x == 0) of_warps[threadIdx.y] = own;
  __syncthreads();
  return over_warp(of_warps[threadIdx.x % kWarps]);
}

__device__ inline float proj_dist2(const float* a, const float* b) {
  return pcops_dist2_f32(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
}
__device__ inline double proj_dist2(const double* a, const double* b) {
  return pcops_dist2_f64(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
}

template <typename R>
__device__ int64_t search_image(const pcops_proj_nn_args& a, int64_t b, const R* point,
                                proj_patch patch) {
  R least = proj_ceiling(&a);
  int2 best = {-1, -1};
  for (int v = patch.top; v < patch.bottom; v++) {
    const R* row = static_cast<const R*>(a.xyz1) + (b * a.height + v) * a.width * 3;
    for (int u = patch.left; u < patch.right; u++) {
      const R distance = proj_dist2(point, row + u * 3);
      if (distance < least) {
        least = distance;
        best = {u, v};
      }
    }
  }
  return best.x < 0 ? -1 : proj_index(&a, b, best.y, best.x);
}

// Returns row * kPlaces + column within the patch, or -1.
template <typename R>
__device__ __forceinline__ int search_box(const R* first, int patch, const R* point, R least) {
  int best = -1;
#pragma unroll
  for (int v = 0; v < patch; v++) {
#pragma unroll
    for (int u = 0; u < patch; u++) {
      const R distance = proj_dist2(point, first + v * kBoxPitch + 3 * u);
      if (distance < least) {
        least = distance;
        best = v * kPlaces + u;
      }
    }
  }
  return best;
}

// Copies `rows` by `columns` points from (top, left) on. What lies outside the image is NaN.
template <typename R>
__device__ __forceinline__ void fill_box(R* box, const R* image, int h, int w, int top, int left,
                                         int rows, int columns) {
  const int first = max(-top, 0), end = min(rows, h - top);
  for (int j = threadIdx.y * 32 + threadIdx.x; j < 3 * columns; j += kThreads) {
    const bool inside = j >= -3 * left && j < 3 * (w - left);
    const R* from = image + int64_t{top + first} * (3 * w) + (3 * left + j);
    for (int row = first; row < (inside ? end : 0); row++, from += 3 * w)
      __pipeline_memcpy_async(box + row * kBoxPitch + j, from, sizeof(R));
    if (inside && end - first == rows) continue;
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
      if (!inside || row < first || row >= end) box[row * kBoxPitch + j] = NAN;
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// blockIdx.x counts an image's tiles, and blockIdx.y images.
template <typename R>
__global__ void __launch_bounds__(kThreads, sizeof(R) == 4 ? 8 : 4)
    match_tile(const pcops_proj_nn_args a, unsigned across, int64_t first_image) {
  __shared__ R box[kBoxRows * kBoxPitch];
  const int h = a.height, w = a.width, patch = a.patch;
  const int x = blockIdx.x % across * 32 + threadIdx.x;
  const int y = blockIdx.x / across * kTileRows + threadIdx.y * kPoints;
  const int64_t b = first_image + blockIdx.y, area = int64_t{h} * w;
  const R* image = static_cast<const R*>(a.xyz0) + 3 * b * area;
  R points[kPoints][3], camera[9];
#pragma unroll
  for (int i = 0; i < kPoints; i++) {
    const int64_t at = int64_t{min(y + i, h - 1)} * (3 * w) + 3 * min(x, w - 1);
    for (int j = 0; j < 3; j++) points[i][j] = __ldg(image + at + j);
  }
  for (int j = 0; j < 9; j++)
    camera[j] = __ldg(static_cast<const R*>(a.cameras) + (a.camera_per_image ? 9 * b : 0) + j);

  proj_corner corners[kPoints];
  bool found[kPoints];
  int4 bounds = {INT_MAX / 2, INT_MAX / 2, INT_MIN / 2, INT_MIN / 2};
#pragma unroll
  for (int i = 0; i < kPoints; i++) {
    found[i] = find_patch(&a, camera, points[i], &corners[i]);
    const auto [u, v] = corners[i];
    if (found[i]) bounds = {min(bounds.x, u), min(bounds.y, v), max(bounds.z, u), max(bounds.w, v)};
  }
  bounds = bound_corners(bounds);
  const int columns = bounds.z - bounds.x + patch, rows = bounds.w - bounds.y + patch;
  const bool boxed = columns <= kBoxColumns && rows <= kBoxRows && rows > 0;
  if (boxed) {
    fill_box(box, static_cast<const R*>(a.xyz1) + 3 * b * area, h, w, bounds.y, bounds.x, rows,
             columns);
  }
  __syncthreads();

  // The points rotate, so that they are indexed by constants only and stay in registers.
#pragma unroll 1
  for (int row = y; row < min(y + kPoints, h); row++) {
    const auto [u, v] = corners[0];
    int64_t match = -1;
    if (found[0] && boxed) {
      const R* first = box + (v - bounds.y) * kBoxPitch + 3 * (u - bounds.x);
      const R ceiling = proj_ceiling(&a);
      const int best = patch == 3   ? search_box(first, 3, points[0], ceiling)
                       : patch == 5 ? search_box(first, 5, points[0], ceiling)
                       : patch == 7 ? search_box(first, 7, points[0], ceiling)
                                    : search_box(first, patch, points[0], ceiling);
      if (best >= 0) match = proj_index(&a, b, v + best / kPlaces, u + best % kPlaces);
    } else if (found[0]) {
      match = search_image(a, b, points[0], clip_patch(&a, corners[0]));
    }
    if (x < w) a.out[b * area + int64_t{row} * w + x] = match;
#pragma unroll
    for (int i = 1; i < kPoints; i++) {
      corners[i - 1] = corners[i], found[i - 1] = found[i];
      for (int j = 0; j < 3; j++) points[i - 1][j] = points[i][j];
    }
  }
}

}  // namespace

extern "C" pcops_status pcops_proj_nn_cuda(pcops_context* ctx, const pcops_proj_nn_args* a) {
  const unsigned across = pcops_ceil_div(a->width, 32), down = pcops_ceil_div(a->height, kTileRows);
  return with_real(ctx, a->dtype, [&](auto element) {
    for (int64_t first = 0; first < a->batch; first += kMaxImages) {
      const dim3 grid(across * down, pcops_min(a->batch - first, kMaxImages));
      PCOPS_TRY(
          launch(ctx, match_tile<decltype(element)>, {grid, dim3(32, kWarps)}, *a, across, first));
    }
    return PCOPS_OK;
  });
}

}  // namespace pcops
