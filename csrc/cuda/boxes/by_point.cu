// The kernels in which a thread takes one point through its scene's boxes: each point's boxes, and
// the gradient of RoI pooling, which so needs neither atomics nor a sort.
#include "common/boxes/inside.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256, kChannels = 16;

// This thread's point. A block has a tile of one cloud.
template <typename T>
struct Point {
  int64_t cloud, row, index;
  bool exists;
  T at[3];  // NaN past the cloud's length

  __device__ Point(const pcops_scenes& s, pcops_fault_flag fault) {
    cloud = cloud_of_tile(&s.points, s.batch, blockIdx.x, kThreads);
    const int64_t i =
        (blockIdx.x - cloud_first_tile(&s.points, cloud, kThreads)) * kThreads + threadIdx.x;
    row = cloud_first_row(&s.points, cloud) + i;
    index = cloud_first_index(&s.points, cloud) + i;
    exists = i < cloud_rows(&s.points, cloud);
    const bool usable = i < cloud_length(&s.points, cloud, fault);
#pragma unroll
    for (int axis = 0; axis < 3; axis++) {
      at[axis] = usable ? static_cast<const T*>(s.points.data)[3 * row + axis] : NAN;
    }
  }

  // Calls `visit(box of the cloud, frame)` for each box that holds the point, lowest first. The
  // whole block calls it.
  template <typename Visit>
  __device__ void visit_boxes(const pcops_scenes& s, Visit visit) const {
    __shared__ __align__(16) T frames[kThreads][FRAME_FIELDS];
    const int64_t first = cloud_first_row(&s.boxes, cloud), boxes = cloud_rows(&s.boxes, cloud);
    for (int64_t base = 0; base < boxes; base += kThreads) {
      const int count = static_cast<int>(pcops_min(boxes - base, kThreads));
      __syncthreads();
      if (threadIdx.x < count) make_frame(frames[threadIdx.x], &s, first + base + threadIdx.x);
      __syncthreads();
      for (int group = 0; group < count; group += 32) {
        unsigned holders = 0;
#pragma unroll 8
        for (int j = 0; j < min(count - group, 32); j++) {
          T local[3];
          holders |= unsigned{frame_holds(frames[group + j], at, local)} << j;
        }
        for (; holders != 0; holders &= holders - 1) {
          const int j = group + __ffs(static_cast<int>(holders)) - 1;
          visit(base + j, frames[j]);
        }
      }
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    mark_points(const pcops_points_in_boxes_args a, pcops_fault_flag fault) {
  const Point<T> point(a.scenes, fault);
  const int64_t offset = cloud_first_index(&a.scenes.boxes, point.cloud);
  int64_t first = -1;
  point.visit_boxes(a.scenes, [&](int64_t box, const T*) {
    if (a.mask) a.mask[point.row * mask_width(&a.scenes) + offset + box] = true;
    if (first < 0) first = offset + box;
  });
  if (a.first && point.exists) a.first[point.row] = first;
}

// Each row of the grid sums kChannels channels.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    unpool_points(const pcops_roi_pool_args a, pcops_fault_flag fault) {
  const Point<T> point(a.scenes, fault);
  const int64_t first_box = cloud_first_row(&a.scenes.boxes, point.cloud);
  const int64_t first = int64_t{blockIdx.y} * kChannels;
  T sums[kChannels] = {};
  point.visit_boxes(a.scenes, [&](int64_t box, const T* frame) {
    const int64_t cell = (first_box + box) * roi_cells(&a) + frame_cell(frame, point.at, a.cells);
#pragma unroll
    for (int c = 0; c < kChannels; c++) {
      const int64_t channel = pcops_min(first + c, a.channels - 1);
      sums[c] += roi_gradient(static_cast<const T*>(a.pooled), &a, cell, channel, point.index);
    }
  });
  T* out = static_cast<T*>(a.feats) + point.row * a.channels + first;
#pragma unroll
  for (int c = 0; c < kChannels; c++) {
    if (point.exists && first + c < a.channels) out[c] = sums[c];
  }
}

unsigned tiles_of(const pcops_scenes& s) {
  return static_cast<unsigned>(clouds_tiles(&s.points, s.batch, kThreads));
}

}  // namespace

extern "C" pcops_status pcops_points_in_boxes_cuda(pcops_context* ctx,
                                                   const pcops_points_in_boxes_args* a) {
  const pcops_scenes& s = a->scenes;
  if (a->mask) {
    PCOPS_TRY(fill_bytes(ctx, a->mask, 0, clouds_rows(&s.points, s.batch) * mask_width(&s)));
  }
  return with_real(ctx, s.dtype, [&](auto real) {
    return launch(ctx, mark_points<decltype(real)>, {tiles_of(s), kThreads}, *a, ctx->fault);
  });
}

extern "C" pcops_status pcops_roi_pool_backward_cuda(pcops_context* ctx,
                                                     const pcops_roi_pool_args* a) {
  const dim3 grid(tiles_of(a->scenes), blocks_for(a->channels, kChannels));
  return with_real(ctx, a->scenes.dtype, [&](auto real) {
    return launch(ctx, unpool_points<decltype(real)>, {grid, kThreads}, *a, ctx->fault);
  });
}

}  // namespace pcops
