// Finds each point's voxel, and its trilinear weights.
#include "common/voxels/points.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    find_cells(const pcops_voxel_cells_args a, const voxel_grid bounds,
               const pcops_fault_flag fault) {
  for (int64_t p = thread_index(); p < a.grid.count; p += thread_count()) {
    voxel_store(a.cells, p, cell_of_point(&a, &bounds, p, fault));
  }
}

__global__ void __launch_bounds__(kThreads) weigh_corners(const pcops_voxel_weights_args a) {
  for (int64_t p = thread_index(); p < a.grid.count; p += thread_count()) weights_of_point(&a, p);
}

}  // namespace

extern "C" pcops_status pcops_voxel_cells_cuda(pcops_context* ctx,
                                               const pcops_voxel_cells_args* a) {
  return launch(ctx, find_cells, {blocks_for(a->grid.count, kThreads), kThreads}, *a,
                voxel_grid_of(a->shape), ctx->fault);
}

extern "C" pcops_status pcops_voxel_weights_cuda(pcops_context* ctx,
                                                 const pcops_voxel_weights_args* a) {
  return launch(ctx, weigh_corners, {blocks_for(a->grid.count, kThreads), kThreads}, *a);
}

}  // namespace pcops
