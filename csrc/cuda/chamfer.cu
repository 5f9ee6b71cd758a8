#include "common/neighbors.h"
#include "cuda/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 1024, kWarpsPerSide = kThreads / 64;

// One block for each pair of clouds, half of it for each side, adding in a fixed order.
template <typename T>
__global__ void __launch_bounds__(kThreads) chamfer_mean(pcops_chamfer_mean_args args) {
  constexpr int kUnroll = 8, kStride = kThreads / 2;
  __shared__ double sums[2][kWarpsPerSide];
  __shared__ int counts[2][kWarpsPerSide];
  const pcops_chamfer_args& chamfer = args.chamfer;
  const int side = threadIdx.x / kStride, member = threadIdx.x % kStride;
  const int64_t b = blockIdx.x, size = side ? chamfer.pairs.points.size : chamfer.pairs.query.size;
  const T* dist2 = static_cast<const T*>(side ? args.dist2[1] : args.dist2[0]) + b * size;
  const int64_t* idx = (side ? chamfer.idx[1] : chamfer.idx[0]) + b * size;
  double sum = 0;
  int count = 0;
  for (int64_t start = member; start < size; start += kUnroll * kStride) {
    T terms[kUnroll];
#pragma unroll
    for (int j = 0; j < kUnroll; j++) terms[j] = dist2[pcops_min(start + j * kStride, size - 1)];
#pragma unroll
    for (int j = 0; j < kUnroll; j++) {
      // Only an infinite distance can stand for a missing neighbour.
      if (start + j * kStride >= size || (isinf(terms[j]) && idx[start + j * kStride] < 0))
        continue;
      sum += terms[j];
      count++;
    }
  }
  for (int mask = 16; mask > 0; mask /= 2) sum += __shfl_xor_sync(kFullWarp, sum, mask);
  count = __reduce_add_sync(kFullWarp, count);
  if (member % 32 == 0) {
    sums[side][member / 32] = sum;
    counts[side][member / 32] = count;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  double distance = 0;
  for (int s = 0; s < 2; s++) {
    sum = count = 0;
    for (int warp = 0; warp < kWarpsPerSide; warp++) {
      sum += sums[s][warp];
      count += counts[s][warp];
    }
    const double weight = count > 0 ? 1.0 / count : 0;
    static_cast<T*>(chamfer.weight)[s * chamfer.pairs.batch + b] = static_cast<T>(weight);
    distance += sum * weight;
  }
  static_cast<T*>(chamfer.distance)[b] = static_cast<T>(distance);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_chamfer_mean_cuda(pcops_context* ctx,
                                                const pcops_chamfer_mean_args* args) {
  using namespace pcops;
  const pcops_cloud_pairs& pairs = args->chamfer.pairs;
  return with_real(ctx, pairs.dtype, [&](auto type) {
    return launch(ctx, chamfer_mean<decltype(type)>, {static_cast<unsigned>(pairs.batch), kThreads},
                  *args);
  });
}
