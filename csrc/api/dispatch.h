// The one place where a call finds its kernel.
#ifndef PCOPS_API_DISPATCH_H
#define PCOPS_API_DISPATCH_H

#include "common/base.h"

// Returns PCOPS_INVALID_ARGUMENT from the calling entry point unless `condition` holds.
#define PCOPS_REQUIRE(ctx, condition, why)                                   \
  do {                                                                       \
    if (!(condition)) return pcops_fail((ctx), PCOPS_INVALID_ARGUMENT, why); \
  } while (0)

// A CPU variant is a weak symbol, so a type that has none is a null pointer. A build with CUDA must
// hold every CUDA kernel, and fails to link otherwise.
#define PCOPS_WEAK __attribute__((weak, visibility("hidden")))
#ifdef PCOPS_WITH_CUDA
#define PCOPS_CUDA_KERNEL_(symbol) symbol
#else
#define PCOPS_CUDA_KERNEL_(symbol) NULL
#endif

// A row of the table holds the floating types in pcops_dtype's order, then the "any" variant.
enum { PCOPS_ANY_TYPE = PCOPS_BF16 + 1 };
#define PCOPS_ROW_(X, name, isa)                                                               \
  X(name##_##isa##_f32), X(name##_##isa##_f64), X(name##_##isa##_f16), X(name##_##isa##_bf16), \
      X(name##_##isa##_any)
#define PCOPS_TABLE_(X, name) \
  PCOPS_ROW_(X, name, portable), PCOPS_ROW_(X, name, avx2), PCOPS_ROW_(X, name, avx512)
#define PCOPS_DECLARE_(symbol) symbol PCOPS_WEAK
#define PCOPS_NAME_(symbol) symbol

// Defines `run(ctx, args, dtype)`, which calls `NAME_cuda`, or the variant of `NAME` for the
// current instruction set and `dtype`.
#define PCOPS_DISPATCHER(run, name, args_type)                                                   \
  typedef pcops_status run##_kernel(pcops_context*, const args_type*);                           \
  run##_kernel name##_cuda, PCOPS_TABLE_(PCOPS_DECLARE_, name);                                  \
  static pcops_status run(pcops_context* ctx, const args_type* args, pcops_dtype dtype) {        \
    static run##_kernel* const table[] = {PCOPS_TABLE_(PCOPS_NAME_, name)};                      \
    run##_kernel* const* row = table + (ptrdiff_t)pcops_current_isa() * (PCOPS_ANY_TYPE + 1);    \
    run##_kernel* kernel = dtype <= PCOPS_BF16 && row[dtype] ? row[dtype] : row[PCOPS_ANY_TYPE]; \
    if (ctx->device != PCOPS_CPU) kernel = PCOPS_CUDA_KERNEL_(name##_cuda);                      \
    return kernel ? kernel(ctx, args) : pcops_no_kernel(ctx);                                    \
  }

// Explains why a dispatcher found nothing to call.
pcops_status pcops_no_kernel(pcops_context* ctx);

#endif
