// Helpers for every kernel, in the subset that a C compiler and nvcc both accept.
#ifndef PCOPS_COMMON_BASE_H
#define PCOPS_COMMON_BASE_H

#include "pcops/core.h"

#ifdef __CUDACC__
#define PCOPS_INLINE static __host__ __device__ __forceinline__
#else
#define PCOPS_INLINE static inline __attribute__((always_inline))
#endif

// Returns from the calling function unless `call` succeeds.
#define PCOPS_TRY(call)                      \
  do {                                       \
    const pcops_status status_ = (call);     \
    if (status_ != PCOPS_OK) return status_; \
  } while (0)

// Points `pointer` at `count` uninitialised elements that live until the operator returns, or
// returns PCOPS_OUT_OF_MEMORY from the calling function. Each use costs about 2 µs of host time.
#define PCOPS_TRY_ALLOCATE(ctx, pointer, count)                                           \
  do {                                                                                    \
    (pointer) = (__typeof__(pointer))pcops_scratch((ctx), (count), sizeof(*(pointer)));   \
    if (!(pointer)) return pcops_fail((ctx), PCOPS_OUT_OF_MEMORY, "no room for scratch"); \
  } while (0)

static inline pcops_status pcops_fail(pcops_context* ctx, pcops_status status, const char* why) {
  ctx->error = why;
  return status;
}

static inline void* pcops_scratch(pcops_context* ctx, int64_t count, size_t element) {
  if (count < 0 || count > (INT64_MAX >> 1) / (int64_t)element) return NULL;
  return ctx->scratch(ctx->owner, (size_t)(count > 0 ? count : 1) * element);
}

PCOPS_INLINE int64_t pcops_min(int64_t a, int64_t b) { return a < b ? a : b; }
PCOPS_INLINE int64_t pcops_max(int64_t a, int64_t b) { return a > b ? a : b; }
PCOPS_INLINE int64_t pcops_clamp(int64_t x, int64_t low, int64_t high) {
  return pcops_min(pcops_max(x, low), high);
}
PCOPS_INLINE int64_t pcops_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PCOPS_INLINE int64_t pcops_round_up(int64_t a, int64_t b) { return pcops_ceil_div(a, b) * b; }

PCOPS_INLINE int pcops_dtype_size(pcops_dtype dtype) {
  switch (dtype) {
    case PCOPS_F64:
    case PCOPS_I64:
    case PCOPS_U64:
      return 8;
    case PCOPS_F32:
    case PCOPS_I32:
    case PCOPS_U32:
      return 4;
    case PCOPS_F16:
    case PCOPS_BF16:
    case PCOPS_I16:
    case PCOPS_U16:
      return 2;
    default:
      return 1;
  }
}

PCOPS_INLINE void pcops_store_fault_word(uint32_t* word, uint32_t value) {
#ifdef __CUDA_ARCH__
  // The word is host memory: reading first would cost more than the rare repeated store.
  *(volatile uint32_t*)word = value;
#else
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

// Safe from any thread of either device.
PCOPS_INLINE void pcops_report(pcops_fault_flag flag, pcops_fault fault) {
  pcops_store_fault_word(flag.word + flag.slot, flag.tag << 8 | (uint32_t)fault);
  pcops_store_fault_word(flag.word, flag.tag << 8 | (uint32_t)fault);
}

// The same, with a row for the message to name.
PCOPS_INLINE void pcops_report_row(pcops_fault_flag flag, pcops_fault fault, int64_t row) {
  if (flag.slot) pcops_store_fault_word(flag.word + flag.slot + 1, (uint32_t)row + 1);
  pcops_report(flag, fault);
}

PCOPS_INLINE int64_t pcops_index_at(pcops_indices indices, int64_t i) {
  return indices.dtype == PCOPS_I64 ? ((const int64_t*)indices.data)[i]
                                    : (int64_t)((const int32_t*)indices.data)[i];
}

// `index` if it lies in [0, n), else -1; anything but -1 itself is reported.
PCOPS_INLINE int64_t pcops_checked_index(int64_t index, int64_t n, pcops_fault_flag flag) {
  if ((uint64_t)index < (uint64_t)n) return index;
  if (index != -1) pcops_report(flag, PCOPS_FAULT_INDEX);
  return -1;
}

#endif
