#include "common/crosscheck.h"
#include "cuda/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    crosscheck(const pcops_crosscheck_args a, const pcops_fault_flag fault) {
  for (int64_t at = thread_index(); at < a.batch * a.n; at += thread_count()) {
    const int64_t b = at < a.n ? 0 : at / a.n;
    a.out[at] = crosscheck_at(&a, b, at - b * a.n, fault);
  }
}

}  // namespace

extern "C" pcops_status pcops_crosscheck_cuda(pcops_context* ctx, const pcops_crosscheck_args* a) {
  return launch(ctx, crosscheck, {blocks_for(a->batch * a->n, 4 * kThreads), kThreads}, *a,
                ctx->fault);
}

}  // namespace pcops
