// Checks and copies the `ptr` of packed clouds, with a block for each.
#include "common/check_ptr.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

struct Copy {
  pcops_clouds clouds;
  int32_t* sound;
};

__global__ void __launch_bounds__(1024)
    check_ptr(Copy first, Copy second, int64_t batch, pcops_fault_flag fault) {
  const Copy copy = blockIdx.x == 0 ? first : second;
  int flaws = 0;
#pragma unroll 4
  for (int64_t b = threadIdx.x; b <= batch; b += blockDim.x) {
    flaws |= ptr_flaws(&copy.clouds, batch, b);
  }
  const bool broken = __syncthreads_or(flaws & PTR_BROKEN), any = __syncthreads_or(flaws);
  flaws = broken ? PTR_BROKEN : any ? PTR_CLOUD_TOO_LARGE : 0;
  if (threadIdx.x == 0) report_ptr(flaws, fault);
#pragma unroll 4
  for (int64_t b = threadIdx.x; b <= batch; b += blockDim.x) {
    copy.sound[b] = sound_ptr(&copy.clouds, b, flaws);
  }
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_check_ptr_cuda(pcops_context* ctx, const pcops_check_ptr_args* args) {
  using namespace pcops;
  const int last = args->count - 1;
  const auto threads = static_cast<unsigned>(pcops_min(pcops_round_up(args->batch + 1, 32), 1024));
  return launch(ctx, check_ptr, {static_cast<unsigned>(args->count), threads},
                {*args->clouds[0], args->sound[0]}, {*args->clouds[last], args->sound[last]},
                args->batch, ctx->fault);
}
