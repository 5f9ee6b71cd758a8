// The cylinder query: a warp reads the points in order until its row is full.
#include "common/compat/graspnet.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

constexpr int kSteps = 4;  // of 32 points, whose loads are in flight together

__global__ void fill_rows(const pcops_graspnet_cylinders_args a) {
  for (int64_t row = thread_index() / 32; row < a.batch * a.m; row += thread_count() / 32) {
    const cylinder c = cylinder_of(&a, row);
    int32_t* idx = a.idx + row * a.k;
    int64_t count = 0;
    for (int64_t first = lane_index(); first - lane_index() < a.n && count < a.k;
         first += 32 * kSteps) {
      bool inside[kSteps];
#pragma unroll
      for (int j = 0; j < kSteps; j++) {
        inside[j] = cylinder_holds(&c, pcops_min(first + 32 * j, a.n - 1)) & (first + 32 * j < a.n);
      }
#pragma unroll
      for (int j = 0; j < kSteps; j++) {
        const unsigned lanes = __ballot_sync(kFullWarp, inside[j]);
        const int64_t slot = count + count_below(lanes);
        if (inside[j] && slot < a.k) idx[slot] = static_cast<int32_t>(first + 32 * j);
        count += __popc(lanes);
      }
    }
    __syncwarp();
    for (int64_t slot = count + lane_index(); slot < a.k; slot += 32)
      idx[slot] = count ? idx[0] : 0;
  }
}

}  // namespace

extern "C" pcops_status pcops_graspnet_cylinders_cuda(pcops_context* ctx,
                                                      const pcops_graspnet_cylinders_args* a) {
  return launch(ctx, fill_rows, over(a->batch * a->m * 32), *a);
}

}  // namespace pcops
