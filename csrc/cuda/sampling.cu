// The choice of kernel, and the kernels that take one sample at a time, a block to a cloud.
#include "common/legacy.h"
#include "cuda/sampling.cuh"

namespace pcops::sampling {
namespace {

constexpr int kThreads = 1024;
constexpr int kResidentThreads = 512;

// Copies each cloud's valid starts to its output, in order.
template <typename T>
__global__ void __launch_bounds__(kThreads) open_with_sets(const Job job) {
  __shared__ int counts[kThreads / 32];
  const sampling_args& a = job.args;
  const int64_t b = blockIdx.x;
  const int64_t length = pcops_length(a.lengths, b, a.n, job.fault);
  unsigned* first_use = job.first_use + b * a.n;
  int opened = 0;
  for (int64_t base = 0; base < a.start_count; base += kThreads) {
    const int64_t s = base + threadIdx.x;
    const int64_t i = s < a.start_count ? sampling_start(&a, b, s, length, job.fault) : -1;
    const bool valid =
        i >= 0 && is_finite(static_cast<const T*>(a.points) + (b * a.n + i) * a.dims, a.dims);
    if (valid && atomicMin(first_use + i, s) != kUnused) pcops_report(job.fault, PCOPS_FAULT_START);
    __syncthreads();
    const bool first = valid && __ldcg(first_use + i) == s;
    const unsigned firsts = __ballot_sync(kFullWarp, first);
    if (lane() == 0) counts[warp()] = __popc(firsts);
    __syncthreads();
    const int before = __reduce_add_sync(kFullWarp, lane() < warp() ? counts[lane()] : 0);
    if (first) a.out[b * a.samples + opened + before + __popc(firsts & lanes_below())] = i;
    opened += __reduce_add_sync(kFullWarp, counts[lane()]);
  }
  if (threadIdx.x == 0) job.opened[b] = opened;
}

// Each thread keeps kHeld consecutive points in registers; shared memory serves them by index.
template <typename T, int kHeld>
__global__ void __launch_bounds__(kResidentThreads) sample_resident(const Job job) {
  extern __shared__ uint4 shared[];
  __shared__ Key<T> tops[2][kResidentThreads / 32];
  T* coordinates = reinterpret_cast<T*>(shared);
  const Cloud<T> cloud(job, blockIdx.x, true);
  const int first = threadIdx.x * kHeld;
  Point<T> held[kHeld] = {};
  unsigned free = 0;
#pragma unroll
  for (int k = 0; k < kHeld; k++) {
    if (first + k >= cloud.length) continue;
    const Point<T> p = cloud.point(first + k);
    memcpy(coordinates + 3 * (first + k), &p, 3 * sizeof(T));
    if (!cloud.is_free(first + k, p)) continue;
    held[k] = p;
    free |= 1U << k;
  }
  __syncthreads();

  const auto lower = [&](int i) {
    const Point<T> sample = {coordinates[3 * i], coordinates[3 * i + 1], coordinates[3 * i + 2]};
#pragma unroll
    for (Point<T>& p : held) p.nearest = fmin(p.nearest, dist2(p, sample));
  };
  int count = 0;
  for (; count < cloud.opened; count++) lower(cloud.start(count));
  for (; count < cloud.samples; count++) {
    T top = 0;
    unsigned at_top = 0;
#pragma unroll
    for (const Point<T>& p : held) top = fmax(top, p.nearest);
#pragma unroll
    for (int k = 0; k < kHeld; k++) at_top |= held[k].nearest == top ? 1U << k : 0;
    at_top &= free;
    const Key<T> key = key_of(top, at_top ? order_of(first + __ffs(at_top) - 1) : 0);
    const int i = index_of(blockDim.x == 32 ? warp_max(key) : block_max(key, tops[count % 2]));
    if (i < 0) break;
    lower(i);
    if (static_cast<unsigned>(i - first) < kHeld) {
      free ^= 1U << (i - first);
      cloud.out[count] = i;
    }
  }
  cloud.pad_from(count);
}

template <typename T>
__device__ T dist2_in_order(const T* p, const T* q, int dims) {
  T sum = 0;
  for (int c = 0; c < dims; c++) sum = fma(p[c] - q[c], p[c] - q[c], sum);
  return sum;
}

// For more than three dimensions. A point that cannot be taken has a negative distance.
template <typename T>
__global__ void __launch_bounds__(kThreads) sample_streamed(const Job job, T* distances) {
  __shared__ Key<T> tops[2][kThreads / 32];
  const Cloud<T> cloud(job, blockIdx.x, true);
  T* nearest = distances + blockIdx.x * job.args.n;
  Key<T> best = 0;
  for (int i = threadIdx.x; i < cloud.length; i += blockDim.x) {
    const bool free = is_finite(cloud.row(i), cloud.dims) && !cloud.is_start(i);
    nearest[i] = free ? INFINITY : -1;
    if (free && best == 0) best = key_of<T>(INFINITY, order_of(i));
  }
  int count = 0;
  for (; count < cloud.samples; count++) {
    const int sample =
        count < cloud.opened ? cloud.start(count) : index_of(block_max(best, tops[count % 2]));
    if (sample < 0) break;
    if (count >= cloud.opened && threadIdx.x == 0) cloud.out[count] = sample;
    best = 0;
    for (int i = threadIdx.x; i < cloud.length; i += blockDim.x) {
      const T d = fmin(nearest[i], dist2_in_order(cloud.row(i), cloud.row(sample), cloud.dims));
      nearest[i] = i == sample ? -1 : d;
      if (i != sample && d >= 0 && key_of(d, order_of(i)) > best) best = key_of(d, order_of(i));
    }
  }
  cloud.pad_from(count);
}

// Bits that order as the numbers do, negative ones included.
template <typename T>
__device__ Bits<T> ordered_bits(T x) {
  constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);
  return x < 0 ? ~bits_of(x) : bits_of(x) | kSign;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    sample_rows(const pcops_furthest_row_sample_args a, T* distances) {
  static_assert(kThreads == LEGACY_MOST_THREADS);
  __shared__ Key<T> tops[2][kThreads / 32];
  const int64_t b = blockIdx.x;
  T* nearest = distances + b * a.n;
  const legacy_order ties = legacy_order_of(a.n, LEGACY_MOST_THREADS);
  const uint32_t first_tie = legacy_tie_key(ties, threadIdx.x);
  int sample = a.n > 0 ? 0 : -1;
  for (int64_t count = 0; count < a.samples; count++) {
    if (threadIdx.x == 0) a.out[b * a.samples + count] = sample;
    Key<T> best = 0;
    for (int i = threadIdx.x; i < a.n; i += blockDim.x) {
      const T entry = static_cast<const T*>(a.dist)[(b * a.n + sample) * a.n + i];
      nearest[i] = fmin(count > 0 ? nearest[i] : T{INFINITY}, entry);
      // A thread has several points only if the block is as wide as the old reduction.
      const int tie = static_cast<int>(first_tie + (i - threadIdx.x) / LEGACY_MOST_THREADS);
      const Key<T> key = Key<T>{ordered_bits(nearest[i])} << 32 | order_of(tie);
      if (key > best) best = key;
    }
    const int tie = index_of(block_max(best, tops[count % 2]));
    if (a.n > 0) sample = static_cast<int>(legacy_point_of_key(ties, tie));
  }
}

Shape block_per_cloud(int64_t batch, int64_t threads, size_t shared_bytes = 0) {
  return {static_cast<unsigned>(batch),
          static_cast<unsigned>(pcops_clamp(pcops_round_up(threads, 32), 32, kThreads)),
          shared_bytes};
}

template <typename T, int kHeld>
pcops_status launch_resident(pcops_context* ctx, const Job& job) {
  const int64_t n = job.args.n;
  return launch(ctx, sample_resident<T, kHeld>,
                block_per_cloud(job.args.batch, pcops_ceil_div(n, kHeld), n * 3 * sizeof(T)), job);
}

template <typename T>
pcops_status sample(pcops_context* ctx, const sampling_args& a) {
  Job job = {a, ctx->fault, nullptr, nullptr};
  if (sampling_start_count(&a) > 1) {
    PCOPS_SCRATCH(ctx, job.first_use, a.batch * a.n);
    PCOPS_SCRATCH(ctx, job.opened, a.batch);
    PCOPS_TRY(fill_bytes(ctx, job.first_use, 0xff, a.batch * a.n * sizeof *job.first_use));
    PCOPS_TRY(launch(ctx, open_with_sets<T>, block_per_cloud(a.batch, kThreads), job));
  }
  if (a.dims > 3) {
    T* distances;
    PCOPS_SCRATCH(ctx, distances, a.batch * a.n);
    return launch(ctx, sample_streamed<T>, block_per_cloud(a.batch, a.n), job, distances);
  }
  if (a.n <= 1024) return launch_resident<T, 4>(ctx, job);
  if (a.n <= 4096 && a.samples <= 512) return launch_resident<T, 8>(ctx, job);
  return sample_in_rounds(ctx, job);
}

template <typename T>
pcops_status sample(pcops_context* ctx, const pcops_furthest_row_sample_args& a) {
  T* distances;
  PCOPS_SCRATCH(ctx, distances, a.batch * a.n);
  return launch(ctx, sample_rows<T>, block_per_cloud(a.batch, a.n), a, distances);
}

}  // namespace

extern "C" pcops_status pcops_furthest_point_sample_cuda(pcops_context* ctx,
                                                         const sampling_args* a) {
  return with_real(ctx, a->dtype, [&](auto zero) { return sample<decltype(zero)>(ctx, *a); });
}

extern "C" pcops_status pcops_furthest_row_sample_cuda(pcops_context* ctx,
                                                       const pcops_furthest_row_sample_args* a) {
  return with_real(ctx, a->dtype, [&](auto zero) { return sample<decltype(zero)>(ctx, *a); });
}

}  // namespace pcops::sampling
