// The process-wide choice of kernels, and what a CPU-only build answers about CUDA.
#include "api/dispatch.h"

#include <stdatomic.h>

static atomic_int chosen_isa = -1;
static atomic_bool baseline_only = false;

#ifdef __x86_64__
#include <cpuid.h>

// GCC 10 and clang 14 have no name for F16C in __builtin_cpu_supports.
static bool has_f16c(void) {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

pcops_isa pcops_best_isa(void) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2") || !has_f16c()) {
    return PCOPS_ISA_PORTABLE;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? PCOPS_ISA_AVX512 : PCOPS_ISA_AVX2;
}
#else
pcops_isa pcops_best_isa(void) { return PCOPS_ISA_PORTABLE; }
#endif

// The answer is kept, since CPUID takes microseconds in a virtual machine.
pcops_isa pcops_current_isa(void) {
  int unset = -1;
  if (chosen_isa == unset) atomic_compare_exchange_strong(&chosen_isa, &unset, pcops_best_isa());
  return (pcops_isa)chosen_isa;
}

bool pcops_set_isa(pcops_isa isa) {
  if ((unsigned)isa > (unsigned)pcops_best_isa()) return false;
  chosen_isa = (int)isa;
  return true;
}

void pcops_set_cuda_baseline(bool baseline) { baseline_only = baseline; }
bool pcops_cuda_baseline(void) { return baseline_only; }

pcops_status pcops_no_kernel(pcops_context* ctx) {
  if (ctx->device == PCOPS_CPU) return pcops_fail(ctx, PCOPS_INVALID_TYPE, "unsupported dtype");
  return pcops_fail(ctx, PCOPS_DEVICE_ERROR,
                    "got a CUDA tensor, but this is a CPU-only build of torch_pcops: install the "
                    "wheel, or reinstall with PCOPS_CUDA=1. The kernels need an NVIDIA GPU of "
                    "compute capability 8.0 or newer");
}

// csrc/cuda/base/runtime.cu replaces the following in a build with CUDA.
#define CPU_ONLY __attribute__((weak))

CPU_ONLY const char* pcops_cuda_targets(void) { return NULL; }
CPU_ONLY int pcops_cuda_version(void) { return 0; }

CPU_ONLY pcops_status pcops_cuda_set_device(pcops_context* ctx, int device, int* previous) {
  *previous = device;
  return pcops_no_kernel(ctx);
}

CPU_ONLY pcops_status pcops_cuda_open(pcops_context* ctx) { return pcops_no_kernel(ctx); }

CPU_ONLY pcops_status pcops_cuda_wait(pcops_context* ctx, bool* waited) {
  *waited = false;
  return pcops_no_kernel(ctx);
}
