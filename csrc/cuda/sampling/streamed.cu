// The choice of kernel, and the kernels that take one sample at a time, a block to a cloud.
#include "cuda/sampling/sampling.cuh"

namespace pcops::sampling {
namespace {

constexpr int kThreads = 1024;

// Steps alternate between two of these, so that each needs one barrier.
template <typename T>
using Tops = Key<T>[kThreads / 32];

// Copies each cloud's valid starts to its output, in order.
template <typename T>
__global__ void __launch_bounds__(kThreads) open_with_sets(const Job job) {
  __shared__ int counts[kThreads / 32];
  const sampling_args& a = job.args;
  const int64_t b = blockIdx.x;
  const Cloud<T> cloud(job.clouds, b, a.dims, job.fault);
  unsigned* first_use = job.first_use + cloud_first_row(&job.clouds, b);
  int opened = 0;
  for (int64_t base = 0; base < a.start_count; base += kThreads) {
    const int64_t s = base + threadIdx.x;
    const int64_t i = s < a.start_count ? sampling_start(&a, b, s, cloud.length, job.fault) : -1;
    const bool valid = i >= 0 && is_finite(cloud.row(i), cloud.dim);
    if (valid && atomicMin(first_use + i, s) != kUnused) pcops_report(job.fault, PCOPS_FAULT_START);
    __syncthreads();
    const bool first = valid && __ldcg(first_use + i) == s;
    const unsigned firsts = __ballot_sync(kFullWarp, first);
    if (lane_index() == 0) counts[warp_index()] = __popc(firsts);
    __syncthreads();
    const int before =
        __reduce_add_sync(kFullWarp, lane_index() < warp_index() ? counts[lane_index()] : 0);
    if (first) a.out[b * a.samples + opened + before + count_below(firsts)] = i;
    opened += __reduce_add_sync(kFullWarp, counts[lane_index()]);
  }
  if (threadIdx.x == 0) job.opened[b] = opened;
}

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
__global__ void __launch_bounds__(kThreads) sample_streamed(const Job job, T* distances) {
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

// Up to this many samples do not repay the sort that rounds begin with, nor their first rounds,
// which yield one or two each. Measured on an H100.
int64_t few_samples(int64_t n, int blocks) {
  return 1 + pcops_max(200000 / n, (n <= 16384 ? 120 : 32) / blocks);
}

template <typename T>
pcops_status sample(pcops_context* ctx, const sampling_args& a) {
  Job job = {a, sampling_clouds(&a), ctx->fault, nullptr, nullptr};
  if (sampling_start_count(&a) > 1) {
    PCOPS_TRY_ALLOCATE(ctx, job.first_use, a.batch * a.n);
    PCOPS_TRY_ALLOCATE(ctx, job.opened, a.batch);
    PCOPS_TRY(fill_bytes(ctx, job.first_use, 0xff, a.batch * a.n * sizeof *job.first_use));
    PCOPS_TRY(launch(ctx, open_with_sets<T>, block_per_cloud(a.batch, kThreads), job));
  }
  if (a.dims <= 3) {
    // Among thousands of points, late rounds yield enough to overtake the registers.
    const bool resident = a.n <= 2048 || (a.n <= kMostResident<T> && a.samples <= 1024);
    if (resident) return sample_in_registers(ctx, job);
    if (a.samples > few_samples(a.n, blocks_per_cloud(ctx, a))) return sample_in_rounds(ctx, job);
  }
  T* distances;
  PCOPS_TRY_ALLOCATE(ctx, distances, a.batch * a.n);
  // Two clouds share a multiprocessor only while all that run at once still fit in the cache.
  const bool paired = a.batch > device_info(ctx).multiprocessors && a.n <= 8192;
  const int threads = paired ? kThreads / 2 : kThreads;
  return launch(ctx, a.dims == 3 ? sample_streamed<T, 3> : sample_streamed<T, 0>,
                block_per_cloud(a.batch, pcops_min(a.n, threads)), job, distances);
}

}  // namespace

extern "C" pcops_status pcops_furthest_point_sample_cuda(pcops_context* ctx,
                                                         const sampling_args* a) {
  return with_real(ctx, a->dtype, [&](auto zero) { return sample<decltype(zero)>(ctx, *a); });
}

}  // namespace pcops::sampling
