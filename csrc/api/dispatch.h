// The one place where a call finds its kernel.
#ifndef PCOPS_API_DISPATCH_H
#define PCOPS_API_DISPATCH_H

#include "common/base.h"

// Returns PCOPS_INVALID_ARGUMENT from the calling entry point unless `condition` holds.
#define PCOPS_REQUIRE(ctx, condition, why)                                   \
  do {                                                                       \
    if (!(condition)) return pcops_fail((ctx), PCOPS_INVALID_ARGUMENT, why); \
  } while (0)

// Kernels are weak symbols, so one that this build does not hold is a null pointer.
#define PCOPS_WEAK __attribute__((weak, visibility("hidden")))

// A row of the table holds the floating types in pcops_dtype's order, then the "any" variant.
enum { PCOPS_ANY_TYPE = PCOPS_BF16 + 1 };
#define PCOPS_ROW_(X, name, isa)                                                               \
  X(name##_##isa##_f32), X(name##_##isa##_f64), X(name##_##isa##_f16), X(name##_##isa##_bf16), \
      X(name##_##isa##_any)
#define PCOPS_TABLE_(X, name) \
  PCOPS_ROW_(X, name, portable), PCOPS_ROW_(X, name, avx2), PCOPS_ROW_(X, name, avx512)
#define PCOPS_DECLARE_(symbol) symbol PCOPS_WEAK
#define PCOPS_NAME_(symbol) symbol

// Defines `run_NAME(ctx, args, dtype)`, which calls `pcops_NAME_cuda`, or the variant of
// `pcops_NAME` for the current instruction set and `dtype`.
#define PCOPS_DISPATCHER(name, args_type)                                                         \
  typedef pcops_status name##_kernel(pcops_context*, const args_type*);                           \
  name##_kernel PCOPS_DECLARE_(pcops_##name##_cuda), PCOPS_TABLE_(PCOPS_DECLARE_, pcops_##name);  \
  static pcops_status run_##name(pcops_context* ctx, const args_type* args, pcops_dtype dtype) {  \
    static name##_kernel* const table[] = {PCOPS_TABLE_(PCOPS_NAME_, pcops_##name)};              \
    name##_kernel* const* row = table + (ptrdiff_t)pcops_current_isa() * (PCOPS_ANY_TYPE + 1);    \
    name##_kernel* kernel = dtype <= PCOPS_BF16 && row[dtype] ? row[dtype] : row[PCOPS_ANY_TYPE]; \
    if (ctx->device != PCOPS_CPU) kernel = pcops_##name##_cuda;                                   \
    return kernel ? kernel(ctx, args) : pcops_no_kernel(ctx);                                     \
  }

// Explains why a dispatcher found nothing to call.
pcops_status pcops_no_kernel(pcops_context* ctx);

#endif
