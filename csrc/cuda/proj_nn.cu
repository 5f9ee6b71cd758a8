// Neighbouring points mostly project to neighbouring pixels, so a block copies the box around its
// patches to shared memory and searches there. Scattered patches are searched where they lie.
#include "common/proj_nn.h"

#include <climits>

#include "common/distance.h"

namespace pcops {
namespace {

constexpr int kWarps = 8;  // a block has a row of 32 points for each
constexpr int kBoxRows = 24, kBoxColumns = 64, kBoxPitch = 3 * kBoxColumns;

// The least and the greatest corner of a block's patches: (x, y) and (z, w).
__device__ int4 bound_corners(bool found, proj_corner corner) {
  __shared__ int4 of_warps[kWarps];
  const auto over_warp = [](int4 own) {
    return int4{__reduce_min_sync(kFullWarp, own.x), __reduce_min_sync(kFullWarp, own.y),
                __reduce_max_sync(kFullWarp, own.z), __reduce_max_sync(kFullWarp, own.w)};
  };
  const int4 none = {INT_MAX / 2, INT_MAX / 2, INT_MIN / 2, INT_MIN / 2};
  const int4 own = over_warp(found ? int4{corner.u, corner.v, corner.u, corner.v} : none);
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

// Returns row * kBoxColumns + column within the patch, or -1.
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
        best = v * kBoxColumns + u;
      }
    }
  }
  return best;
}

// blockIdx.x counts an image's tiles.
template <typename R>
__global__ void __launch_bounds__(32 * kWarps)
    match_tile(const pcops_proj_nn_args a, unsigned across) {
  __shared__ R box[kBoxRows * kBoxPitch];
  const int h = a.height, w = a.width, patch = a.patch;
  const int x = blockIdx.x % across * 32 + threadIdx.x,
            y = blockIdx.x / across * kWarps + threadIdx.y;
  for (int64_t b = blockIdx.y; b < a.batch; b += gridDim.y) {
    const int64_t i = (b * h + min(y, h - 1)) * w + min(x, w - 1);
    R point[3], camera[9];
    for (int j = 0; j < 3; j++) point[j] = __ldg(static_cast<const R*>(a.xyz0) + 3 * i + j);
    for (int j = 0; j < 9; j++)
      camera[j] = __ldg(static_cast<const R*>(a.cameras) + (a.camera_per_image ? 9 * b : 0) + j);
    proj_corner corner = {};
    const bool found = find_patch(&a, camera, point, &corner);

    const int4 bounds = bound_corners(found, corner);
    const int columns = bounds.z - bounds.x + patch, rows = bounds.w - bounds.y + patch;
    const bool boxed = columns <= kBoxColumns && rows <= kBoxRows;
    for (int row = threadIdx.y; boxed && row < rows; row += kWarps) {
      const int v = bounds.y + row;
      const R* from = static_cast<const R*>(a.xyz1) + ((b * h + v) * w + bounds.x) * 3;
      const int begin = -3 * bounds.x, end = v >= 0 && v < h ? 3 * min(columns, w - bounds.x) : 0;
#pragma unroll
      for (int first = 0; first < kBoxPitch; first += 32) {
        const int j = first + threadIdx.x;
        box[row * kBoxPitch + j] = j >= begin && j < end ? __ldg(from + j) : R(NAN);
      }
    }
    __syncthreads();

    int64_t match = -1;
    if (found && boxed) {
      const R* first = box + (corner.v - bounds.y) * kBoxPitch + 3 * (corner.u - bounds.x);
      const R ceiling = proj_ceiling(&a);
      const int best = patch == 3   ? search_box(first, 3, point, ceiling)
                       : patch == 5 ? search_box(first, 5, point, ceiling)
                       : patch == 7 ? search_box(first, 7, point, ceiling)
                                    : search_box(first, patch, point, ceiling);
      if (best >= 0)
        match = proj_index(&a, b, corner.v + best / kBoxColumns, corner.u + best % kBoxColumns);
    } else if (found) {
      match = search_image(a, b, point, clip_patch(&a, corner));
    }
    if (x < w && y < h) a.out[i] = match;
  }
}

}  // namespace

extern "C" pcops_status pcops_proj_nn_cuda(pcops_context* ctx, const pcops_proj_nn_args* a) {
  const unsigned across = pcops_ceil_div(a->width, 32);
  const dim3 grid(across * pcops_ceil_div(a->height, kWarps), pcops_min(a->batch, 65535));
  return with_real(ctx, a->dtype, [&](auto element) {
    return launch(ctx, match_tile<decltype(element)>, {grid, dim3(32, kWarps)}, *a, across);
  });
}

}  // namespace pcops
