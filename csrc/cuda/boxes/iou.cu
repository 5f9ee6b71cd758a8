// Box overlap and its gradient.
#include "cuda/boxes/pairs.cuh"

namespace pcops {
namespace {

using Args = pcops_box_iou_args;

constexpr int kAlignedThreads = 64, kSumThreads = 512;

template <typename T>
__global__ void __launch_bounds__(kTileThreads, 3) overlap_tiles(const Args a, int tile_rows) {
  __shared__ PairTile<T> tile;
  const int64_t across = pcops_ceil_div(a.m, kTileColumns);
  const int64_t top = blockIdx.x / across * tile_rows, left = blockIdx.x % across * kTileColumns;
  const int height = static_cast<int>(pcops_min(a.n - top, tile_rows));
  const int width = static_cast<int>(pcops_min(a.m - left, kTileColumns));
  const int i = static_cast<int>(threadIdx.x), j = kTileThreads - 1 - i;
  if (i < height) tile.rows[i] = Circle<T>::of(a.format, a.a, top + i);
  if (j < width) tile.columns[j] = Circle<T>::of(a.format, a.b, left + j);
  T* out = static_cast<T*>(a.out) + top * a.m + left;
  const auto clear = [&](int r, int c) {
    out[r * a.m + c] = 0;
    return true;
  };
  tile.sift(height, width, clear, [&](int r, int c) {
    const Box box(a.format, a.a, top + r), other(a.format, a.b, left + c);
    out[r * a.m + c] = static_cast<T>(box.overlap(other, a.normalize));
  });
}

__global__ void __launch_bounds__(kAlignedThreads) overlap_aligned(const Args a) {
  const int64_t i = thread_index();
  if (i >= a.n) return;
  const double value = Box(a.format, a.a, i).overlap(Box(a.format, a.b, i), a.normalize);
  store_element(a.out, a.format.dtype, i, value);
}

// Adds to `sums` the gradient by box `row` of its overlap with the other operand's box `column`.
__device__ __forceinline__ void add_gradient(const Args& a, const iou_side& side, int64_t row,
                                             int64_t column, double* sums) {
  const Box box(a.format, side.boxes, row), other(a.format, side.other_boxes, column);
  wide gradient[BOX_FIELDS];
  if (box.overlap(other, a.normalize, gradient) == 0) return;
  double upstream = 0;
  load_element(&upstream, a.grad_out, a.format.dtype,
               row * side.stride + column * side.other_stride);
#pragma unroll
  for (int field = 0; field < BOX_FIELDS; field++) sums[field] += upstream * gradient[field].value;
}

__global__ void __launch_bounds__(kAlignedThreads) gradient_aligned(const Args a) {
  const iou_side side = iou_side_of(&a, blockIdx.y == 1);
  const int64_t i = thread_index();
  if (i >= a.n || !side.grad) return;
  double sums[BOX_FIELDS] = {};
  add_gradient(a, side, i, i, sums);
  store_box_gradient(a.format, side.grad, i, sums);
}

// A block for each box sums over the other operand, in a fixed order.
__global__ void __launch_bounds__(kSumThreads) gradient_sums(const Args a, const iou_side side) {
  __shared__ double partial[kSumThreads / 32][BOX_FIELDS];
  const auto own = Circle<double>::of(a.format, side.boxes, blockIdx.x);
  double sums[BOX_FIELDS] = {};
  for (int64_t column = threadIdx.x; column < side.others; column += blockDim.x) {
    if (own.meets(Circle<double>::of(a.format, side.other_boxes, column))) {
      add_gradient(a, side, blockIdx.x, column, sums);
    }
  }
#pragma unroll
  for (int field = 0; field < BOX_FIELDS; field++) {
    sums[field] = warp_sum(sums[field]);
    if (lane_index() == 0) partial[warp_index()][field] = sums[field];
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < blockDim.x / 32; warp++) {
#pragma unroll
    for (int field = 0; field < BOX_FIELDS; field++) sums[field] += partial[warp][field];
  }
  store_box_gradient(a.format, side.grad, blockIdx.x, sums);
}

}  // namespace

extern "C" pcops_status pcops_box_iou_cuda(pcops_context* ctx, const Args* a) {
  if (a->aligned) {
    return launch(ctx, overlap_aligned, {blocks_for(a->n, kAlignedThreads), kAlignedThreads}, *a);
  }
  // Tiles are as tall as fits, unless that leaves multiprocessors idle.
  const int64_t across = pcops_ceil_div(a->m, kTileColumns), width = pcops_min(a->m, kTileColumns);
  const int64_t spread = a->n * across / (3 * device_info(ctx).multiprocessors);
  const int64_t rows = pcops_min(pcops_clamp(spread, 4, kTileRows), kTilePairs / width);
  const int64_t tiles = across * pcops_ceil_div(a->n, rows);
  if (tiles > INT32_MAX) return pcops_fail(ctx, PCOPS_INVALID_ARGUMENT, "there are too many pairs");
  return with_real(ctx, a->format.dtype, [&](auto real) {
    return launch(ctx, overlap_tiles<decltype(real)>, {static_cast<unsigned>(tiles), kTileThreads},
                  *a, static_cast<int>(rows));
  });
}

extern "C" pcops_status pcops_box_iou_backward_cuda(pcops_context* ctx, const Args* a) {
  if (a->aligned) {
    const dim3 grid(blocks_for(a->n, kAlignedThreads), 2);
    return launch(ctx, gradient_aligned, {grid, kAlignedThreads}, *a);
  }
  for (const bool second : {false, true}) {
    const iou_side side = iou_side_of(a, second);
    if (!side.grad || side.count == 0) continue;
    const auto threads =
        static_cast<unsigned>(32 * pcops_clamp(side.others / 512, 1, kSumThreads / 32));
    PCOPS_TRY(launch(ctx, gradient_sums, {static_cast<unsigned>(side.count), threads}, *a, side));
  }
  return PCOPS_OK;
}

}  // namespace pcops
