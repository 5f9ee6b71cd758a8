// Furthest point sampling from a matrix of distances, a block to a matrix.
#include "common/compat/tie_order.h"
#include "cuda/sampling/sampling.cuh"
#include "pcops/compat/mmcv.h"

namespace pcops {
namespace {

using namespace sampling;

constexpr int kThreads = TIE_MOST_THREADS;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    sample_matrix(const pcops_mmcv_sample_with_dist_args a, T* distances) {
  __shared__ Key<T> tops[2][kThreads / 32];
  const int64_t b = blockIdx.x;
  T* nearest = distances + b * a.n;
  const tie_order ties = tie_order_of(a.n, TIE_MOST_THREADS);
  const uint32_t first_tie = tie_key(ties, threadIdx.x);
  int sample = a.n > 0 ? 0 : -1;
  for (int64_t count = 0; count < a.samples; count++) {
    if (threadIdx.x == 0) a.out[b * a.samples + count] = sample;
    Key<T> best = 0;
    for (int i = threadIdx.x; i < a.n; i += blockDim.x) {
      const T entry = static_cast<const T*>(a.dist)[(b * a.n + sample) * a.n + i];
      nearest[i] = fmin(count > 0 ? nearest[i] : T{INFINITY}, entry);
      // A thread has several points only if the block is as wide as the old reduction.
      const int tie = static_cast<int>(first_tie + (i - threadIdx.x) / TIE_MOST_THREADS);
      const Key<T> key = Key<T>{ordered_bits(nearest[i])} << 32 | order_of(tie);
      if (key > best) best = key;
    }
    const int tie = index_of(block_max(best, tops[count % 2], blockDim.x / 32));
    if (a.n > 0) sample = static_cast<int>(tie_point_of_key(ties, tie));
  }
}

}  // namespace

extern "C" pcops_status pcops_mmcv_sample_with_dist_cuda(
    pcops_context* ctx, const pcops_mmcv_sample_with_dist_args* a) {
  return with_real(ctx, a->dtype, [&](auto zero) {
    decltype(zero)* distances;
    PCOPS_TRY_ALLOCATE(ctx, distances, a->batch * a->n);
    return launch(ctx, sample_matrix<decltype(zero)>, block_per_cloud(a->batch, a->n), *a,
                  distances);
  });
}

}  // namespace pcops
