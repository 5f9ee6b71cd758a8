// The gradient of extrusion: each column's sum over its filled levels.
#include "common/extrude/columns.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 128;
constexpr int kColumnLanes = 8;

// A few lanes share a column and read only its filled levels.
template <typename T>
__global__ void __launch_bounds__(kThreads) sum_columns(const pcops_extrude_args a) {
  const int lane = threadIdx.x % kColumnLanes;
  for (int64_t pixel = thread_index() / kColumnLanes; pixel < a.pixels;
       pixel += thread_count() / kColumnLanes) {
    const T* column = static_cast<const T*>(a.in) + pixel * a.depth;
    const int64_t levels = extrude_levels(&a, pixel);
    Real<T> sum = 0;
#pragma unroll 4
    for (int64_t z = lane; z < levels; z += kColumnLanes) sum += static_cast<Real<T>>(column[z]);
    sum = warp_sum<kColumnLanes>(sum);
    if (lane == 0) static_cast<T*>(a.out)[pixel] = static_cast<T>(sum);
  }
}

}  // namespace

extern "C" pcops_status pcops_extrude_backward_cuda(pcops_context* ctx,
                                                    const pcops_extrude_args* a) {
  return with_floating(ctx, a->dtype, [&](auto element) {
    const unsigned blocks = blocks_for(a->pixels, kThreads / kColumnLanes);
    return launch(ctx, sum_columns<decltype(element)>, {blocks, kThreads}, *a);
  });
}

}  // namespace pcops
