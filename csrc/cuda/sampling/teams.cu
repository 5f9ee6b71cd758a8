// Deals the blocks of a launch to packed clouds, by their sizes.
#include "cuda/sampling/teams.cuh"

namespace pcops::sampling {
namespace {

constexpr int kThreads = 1024;

// One block.
__global__ void __launch_bounds__(kThreads)
    deal_clouds(const Job job, const DealRules rules, int blocks) {
  __shared__ unsigned long long large_points;
  __shared__ int small_clouds, dealt, queued;
  if (threadIdx.x == 0) large_points = small_clouds = dealt = queued = 0;
  __syncthreads();
  const sampling_args& a = job.args;
  unsigned long long points = 0;
  int small = 0;
  for (int64_t b = threadIdx.x; b < a.batch; b += blockDim.x) {
    if (cloud_rows(&job.outputs, b) == 0) continue;
    const bool is_small = rules.is_small(job, b);
    small += is_small;
    points += is_small ? 0 : cloud_rows(&job.clouds, b);
  }
  if (points > 0) atomicAdd(&large_points, points);
  if (small > 0) atomicAdd(&small_clouds, small);
  __syncthreads();

  // A few small clouds get a block each beside the large ones, so that they need not wait for them.
  const bool together = large_points > 0 && small_clouds <= blocks / 4;
  const int64_t spare = blocks - (together ? small_clouds : 0);
  Deal& deal = *job.deal;
  for (int64_t b = threadIdx.x; b < a.batch; b += blockDim.x) {
    const int64_t n = cloud_rows(&job.clouds, b);
    const bool is_small = rules.is_small(job, b);
    if ((is_small && !together) || cloud_rows(&job.outputs, b) == 0) continue;
    const int64_t earned = is_small ? 0 : n * spare / large_points;
    const int size = pcops_min(pcops_min(earned, n / rules.least_points), rules.most_blocks);
    if (size < 2) {
      deal.queue()[atomicAdd(&queued, 1)] = static_cast<int>(b);
      continue;
    }
    Team* teams = deal.teams + atomicAdd(&dealt, size);
    for (int rank = 0; rank < size; rank++) teams[rank] = {static_cast<int>(b), rank, size};
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    deal.rules = rules;
    deal.together = together;
    deal.dealt = dealt;
    deal.queued = queued;
    deal.taken = 0;
  }
}

}  // namespace

pcops_status deal_blocks(pcops_context* ctx, Job& job, const DealRules& rules) {
  const int limit = job.args.samples <= rules.few_samples ? rules.brief_limit : rules.small_limit;
  if (job.args.n <= limit) return PCOPS_OK;
  int* words;
  PCOPS_TRY_ALLOCATE(ctx, words, sizeof(Deal) / sizeof(int) + job.args.batch);
  job.deal = reinterpret_cast<Deal*>(words);
  return launch(ctx, deal_clouds, block_per_cloud(1, job.args.batch), job, rules,
                dealt_blocks(device_info(ctx)));
}

}  // namespace pcops::sampling
