// Copies rows to a dense volume, and back.
#include "common/voxels/volume.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

constexpr int kStrip = 8;  // channels

// Lanes take adjacent rows, which mostly are adjacent in the volume too.
__global__ void copy_voxels(const __grid_constant__ pcops_voxel_volume_args a, int64_t strips,
                            pcops_fault_flag fault) {
  for (int64_t i = thread_index(); i < strips * a.rows; i += thread_count()) {
    const int64_t first = i / a.rows * kStrip;
    copy_voxel(&a, i % a.rows, first, pcops_min(first + kStrip, a.channels), fault);
  }
}

}  // namespace

extern "C" pcops_status pcops_voxel_volume_cuda(pcops_context* ctx,
                                                const pcops_voxel_volume_args* a) {
  const int64_t strips = pcops_ceil_div(a->channels, kStrip);
  return launch(ctx, copy_voxels, over(strips * a->rows), *a, strips, ctx->fault);
}

}  // namespace pcops
