// Cross-checks two index maps.
#include "cuda/base/runtime.cuh"
#include "pcops/crosscheck.h"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;

// The second load depends on the first, so a thread keeps several of each in flight.
template <typename Forward, typename Backward>
__global__ void __launch_bounds__(kThreads)
    crosscheck(const pcops_crosscheck_args a, const pcops_fault_flag fault) {
  const auto* forward = static_cast<const Forward*>(a.forward.data);
  const auto* backward = static_cast<const Backward*>(a.backward.data);
  const int64_t count = a.batch * a.n;
  for (int64_t first = int64_t{blockIdx.x} * kThreads * kPerThread + threadIdx.x; first < count;
       first += thread_count() * kPerThread) {
    int64_t there[kPerThread], own[kPerThread], back[kPerThread];
#pragma unroll
    for (int k = 0; k < kPerThread; k++) {
      const int64_t at = first + k * kThreads;
      there[k] = at < count ? __ldcs(forward + at) : -1;
    }
    bool bad = false;
#pragma unroll
    for (int k = 0; k < kPerThread; k++) {
      const int64_t at = first + k * kThreads, b = a.batch == 1 ? 0 : at / a.n;
      own[k] = at - b * a.n;
      back[k] = there[k] >= 0 && there[k] < a.m ? __ldg(backward + b * a.m + there[k]) : -1;
      bad |= there[k] >= a.m;
    }
#pragma unroll
    for (int k = 0; k < kPerThread; k++) {
      if (first + k * kThreads < count) a.out[first + k * kThreads] = back[k] == own[k];
    }
    if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
  }
}

template <typename Forward>
auto kernel_for(pcops_dtype backward) {
  return backward == PCOPS_I64 ? crosscheck<Forward, int64_t> : crosscheck<Forward, int32_t>;
}

}  // namespace

extern "C" pcops_status pcops_crosscheck_cuda(pcops_context* ctx, const pcops_crosscheck_args* a) {
  const auto kernel = a->forward.dtype == PCOPS_I64 ? kernel_for<int64_t>(a->backward.dtype)
                                                    : kernel_for<int32_t>(a->backward.dtype);
  return launch(ctx, kernel, {blocks_for(a->batch * a->n, kPerThread * kThreads), kThreads}, *a,
                ctx->fault);
}

}  // namespace pcops
