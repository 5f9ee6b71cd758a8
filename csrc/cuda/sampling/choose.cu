// Chooses a sampler. The limits are crossovers on an H100: `python -m benchmarks.kernels sampling`.
#include <algorithm>

#include "common/sampling/kernels.h"
#include "cuda/sampling/teams.cuh"

namespace pcops::sampling {
namespace {

// Registers win on clouds up to this size. On larger ones, late rounds yield so many samples that
// rounds overtake them after this many, or fewer if a packed cloud has several blocks.
constexpr int kSmallCloud = 2048, kMostResidentSamples = 1024, kMostResidentSamplesIfShared = 768;

// Rounds begin with a sort, and their first ones yield only a sample or two. That costs as much as
// streaming this many samples. A cloud that stays in one multiprocessor's L1 cache streams faster,
// but on one block: there it costs as much as streaming this many points in all, and no less than
// this many samples over the number of blocks that rounds would have.
constexpr int64_t kSetupSamples = 32;
constexpr int64_t kCachedCloud = 16'384, kSetupPointsIfCached = 200'000,
                  kSetupSamplesIfCached = 120;

int most_resident_samples(const sampling_args& a, const DeviceInfo& device) {
  return a.ptr.data && blocks_per_cloud(device, a) > 2 ? kMostResidentSamplesIfShared
                                                       : kMostResidentSamples;
}

bool can_run(pcops_kernel kernel, const sampling_args& a, const DeviceInfo& device) {
  if (kernel == CUDA_SAMPLING_STREAMED) return true;
  if (kernel == CUDA_SAMPLING_ROUNDS) return a.dims <= 3 && a.n > 0;
  return a.dims <= 3 && a.n <= most_resident(device, a.dtype);
}

pcops_kernel fastest(const sampling_args& a, const DeviceInfo& device) {
  if (a.dims > 3) return CUDA_SAMPLING_STREAMED;
  if (can_run(CUDA_SAMPLING_REGISTERS, a, device) &&
      (a.n <= kSmallCloud || a.samples <= most_resident_samples(a, device))) {
    return CUDA_SAMPLING_REGISTERS;
  }
  const int64_t setup = a.n > kCachedCloud
                            ? kSetupSamples
                            : pcops_max(kSetupPointsIfCached / a.n,
                                        kSetupSamplesIfCached / blocks_per_cloud(device, a));
  return a.samples > 1 + setup ? CUDA_SAMPLING_ROUNDS : CUDA_SAMPLING_STREAMED;
}

// The choice above saw only bounds on the packed clouds and their samples. Where those leave it
// open, each cloud goes to registers or to rounds by its own sizes.
pcops_status sample_packed(pcops_context* ctx, Job& job, pcops_kernel kernel,
                           const DeviceInfo& device) {
  const sampling_args& a = job.args;
  if (kernel == CUDA_SAMPLING_STREAMED) {
    PCOPS_TRY(deal_blocks(ctx, job, streamed_rules(a)));
    return sample_streamed(ctx, job);
  }
  const int limit = resident_limit(device, a);
  PCOPS_TRY(deal_blocks(ctx, job,
                        {std::min(limit, kSmallCloud), limit, most_resident_samples(a, device),
                         kLeastRoundsPoints, kMostRoundsBlocks}));
  PCOPS_TRY(sample_small_in_registers(ctx, job, limit));
  return job.deal ? sample_in_rounds(ctx, job) : PCOPS_OK;
}

}  // namespace

extern "C" pcops_status pcops_furthest_point_sample_cuda(pcops_context* ctx,
                                                         const sampling_args* a) {
  Job job = {*a, sampling_clouds(a), sampling_outputs(a), ctx->fault};
  const DeviceInfo device = device_info(ctx);
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, *a, device);
  pcops_note_kernel(kernel);
  PCOPS_TRY(copy_starts(ctx, job));
  if (clouds_are_packed(&job.clouds)) return sample_packed(ctx, job, kernel, device);
  if (kernel == CUDA_SAMPLING_REGISTERS) return sample_in_registers(ctx, job);
  return kernel == CUDA_SAMPLING_ROUNDS ? sample_in_rounds(ctx, job) : sample_streamed(ctx, job);
}

}  // namespace pcops::sampling
