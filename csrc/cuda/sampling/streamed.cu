// Brute-force sampling, which takes one sample at a time, a block to a cloud.
#include "cuda/sampling/sampling.cuh"

namespace pcops::sampling {
namespace {

constexpr int kThreads = 1024;

// Steps alternate between two of these, so that each needs one barrier.
template <typename T>
using Tops = Key<T>[kThreads / 32];

template <typename T>
__device__ T dist2_between(const T* p, const T* q, int dims) {
  if (dims == 3) return squared_norm(p[0] - q[0], p[1] - q[1], p[2] - q[2]);
  T sum = 0;
  for (int c = 0; c < dims; c++) sum = fma(p[c] - q[c], p[c] - q[c], sum);
  return sum;
}

// Measures every point against every sample. kDims is 0 if the number of dimensions is not fixed.
// A point that cannot be taken has a negative distance.
template <typename T, int kDims>
__global__ void __launch_bounds__(kThreads) sample_all_pairs(const Job job, T* distances) {
  __shared__ Tops<T> tops[2];
  const SampledCloud<T> cloud(job, blockIdx.x, true);
  const int dims = kDims ? kDims : cloud.dim;
  const T* __restrict__ points = cloud.data;
  T* __restrict__ nearest = distances + cloud_first_row(&job.clouds, blockIdx.x);
  const auto row = [&](int64_t i) { return points + i * dims; };
  const auto is_free = [&](int i) { return is_finite(row(i), dims) & !cloud.is_start(i); };
  Key<T> best = 0;
  for (int i = threadIdx.x; cloud.opened == 0 && best == 0 && i < cloud.length; i += blockDim.x) {
    if (is_free(i)) best = key_of<T>(INFINITY, order_of(i));
  }
  int count = 0;
  while (true) {
    const int sample = count < cloud.opened
                           ? cloud.start(count)
                           : index_of(block_max(best, tops[count % 2], blockDim.x / 32));
    if (sample < 0) break;
    if (count >= cloud.opened && threadIdx.x == 0) cloud.out[count] = sample;
    if (++count == cloud.samples) break;
    T top = -1;
    int at = -1;
    const auto lower = [&](auto nearest_before) {
#pragma unroll 4
      for (int i = threadIdx.x; i < cloud.length; i += blockDim.x) {
        const T lowered = fmin(nearest_before(i), dist2_between(row(i), row(sample), dims));
        const T d = i == sample ? -1 : lowered;
        nearest[i] = d;
        at = d > top ? i : at;
        top = fmax(top, d);
      }
    };
    if (count == 1) {
      lower([&](int i) -> T { return is_free(i) ? INFINITY : -1; });
    } else {
      lower([&](int i) { return nearest[i]; });
    }
    best = at < 0 ? 0 : key_of(top, order_of(at));
  }
  cloud.pad_from(count);
}

}  // namespace

pcops_status sample_streamed(pcops_context* ctx, const Job& job) {
  // Two clouds share a multiprocessor only while all that run at once still fit in the cache.
  constexpr int64_t kMostPairedPoints = 8192;
  const sampling_args& a = job.args;
  const bool paired = a.batch > device_info(ctx).multiprocessors && a.n <= kMostPairedPoints;
  const Shape shape = block_per_cloud(a.batch, pcops_min(a.n, paired ? kThreads / 2 : kThreads));
  return with_real(ctx, a.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* distances;
    PCOPS_TRY_ALLOCATE(ctx, distances, cloud_first_row(&job.clouds, a.batch));
    return launch(ctx, a.dims == 3 ? sample_all_pairs<T, 3> : sample_all_pairs<T, 0>, shape, job,
                  distances);
  });
}

}  // namespace pcops::sampling
