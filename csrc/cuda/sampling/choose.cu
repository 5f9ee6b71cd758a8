// Chooses a sampler. The limits are crossovers on an H100: `python -m benchmarks.kernels sampling`.
#include "common/sampling/kernels.h"
#include "cuda/sampling/sampling.cuh"

namespace pcops::sampling {
namespace {

// Registers win on clouds up to this size. On larger ones, late rounds yield so many samples that
// rounds overtake them after this many.
constexpr int64_t kSmallCloud = 2048, kMostResidentSamples = 1024;

// Rounds begin with a sort, and their first ones yield only a sample or two. That costs as much as
// streaming this many points in all, and no less than this many samples, over the number of blocks.
// Streaming is cheaper while a cloud stays in a multiprocessor's L1 cache.
constexpr int64_t kSetupPoints = 200'000, kSetupSamples = 32;
constexpr int64_t kCachedCloud = 16'384, kSetupSamplesIfCached = 120;

bool can_run(pcops_kernel kernel, const sampling_args& a, const DeviceInfo&) {
  if (kernel == CUDA_SAMPLING_STREAMED) return true;
  if (kernel == CUDA_SAMPLING_ROUNDS) return a.dims <= 3 && a.n > 0;
  return a.dims <= 3 &&
         a.n <= (a.dtype == PCOPS_F64 ? kMostResident<double> : kMostResident<float>);
}

pcops_kernel fastest(const sampling_args& a, const DeviceInfo& device) {
  if (a.dims > 3) return CUDA_SAMPLING_STREAMED;
  if (can_run(CUDA_SAMPLING_REGISTERS, a, device) &&
      (a.n <= kSmallCloud || a.samples <= kMostResidentSamples)) {
    return CUDA_SAMPLING_REGISTERS;
  }
  const int64_t least = a.n <= kCachedCloud ? kSetupSamplesIfCached : kSetupSamples;
  const int64_t setup = 1 + pcops_max(kSetupPoints / a.n, least / blocks_per_cloud(device, a));
  return a.samples > setup ? CUDA_SAMPLING_ROUNDS : CUDA_SAMPLING_STREAMED;
}

}  // namespace

extern "C" pcops_status pcops_furthest_point_sample_cuda(pcops_context* ctx,
                                                         const sampling_args* a) {
  Job job = {*a, sampling_clouds(a), ctx->fault, nullptr, nullptr};
  if (sampling_start_count(a) > 1) PCOPS_TRY(copy_starts(ctx, job));
  const DeviceInfo device = device_info(ctx);
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, *a, device);
  pcops_note_kernel(kernel);
  if (kernel == CUDA_SAMPLING_REGISTERS) return sample_in_registers(ctx, job);
  return kernel == CUDA_SAMPLING_ROUNDS ? sample_in_rounds(ctx, job) : sample_streamed(ctx, job);
}

}  // namespace pcops::sampling
