// Opens each cloud's samples with its set of starts.
#include "cuda/sampling/sampling.cuh"

namespace pcops::sampling {
namespace {

constexpr int kThreads = 1024;

// Copies each cloud's valid starts to its output, in order.
template <typename T>
__global__ void __launch_bounds__(kThreads) open_with_sets(const Job job) {
  __shared__ int counts[kThreads / 32];
  const sampling_args& a = job.args;
  const int64_t b = blockIdx.x;
  const int64_t samples = cloud_rows(&job.outputs, b);
  int64_t* out = a.out + cloud_first_row(&job.outputs, b);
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
    const int before = reduce_add(lane_index() < warp_index() ? counts[lane_index()] : 0);
    const int at = opened + before + count_below(firsts);
    if (first && at < samples) out[at] = cloud_first_index(&job.clouds, b) + i;
    opened += reduce_add(counts[lane_index()]);
  }
  if (threadIdx.x == 0) job.opened[b] = pcops_min(opened, samples);
}

}  // namespace

pcops_status copy_starts(pcops_context* ctx, Job& job) {
  if (sampling_start_count(&job.args) <= 1) return PCOPS_OK;
  const int64_t batch = job.args.batch, rows = clouds_rows(&job.clouds, batch);
  PCOPS_TRY_ALLOCATE(ctx, job.first_use, rows);
  PCOPS_TRY_ALLOCATE(ctx, job.opened, batch);
  PCOPS_TRY(fill_bytes(ctx, job.first_use, 0xff, rows * sizeof *job.first_use));
  return with_real(ctx, job.args.dtype, [&](auto zero) {
    return launch(ctx, open_with_sets<decltype(zero)>, block_per_cloud(batch, kThreads), job);
  });
}

}  // namespace pcops::sampling
