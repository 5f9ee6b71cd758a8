// The size and type checks that the drop-ins' entry points share.
#ifndef PCOPS_API_COMPAT_SIZES_H
#define PCOPS_API_COMPAT_SIZES_H

#include "api/dispatch.h"
#include "pcops/neighbors.h"

static inline pcops_status validate_sizes(pcops_context* ctx, int64_t points, int64_t other) {
  PCOPS_REQUIRE(ctx, points >= 0 && other >= 0, "sizes must not be negative");
  PCOPS_REQUIRE(ctx, points <= INT32_MAX, "there must be fewer than 2^31 points");
  return PCOPS_OK;
}

static inline pcops_status validate_real(pcops_context* ctx, pcops_dtype dtype) {
  if (dtype == PCOPS_F32 || dtype == PCOPS_F64) return PCOPS_OK;
  return pcops_fail(ctx, PCOPS_INVALID_TYPE, "the dtype must be float32 or float64");
}

// The product of three sizes, or one that no allocation can meet.
static inline int64_t elements(int64_t a, int64_t b, int64_t c) {
  const int64_t most = (int64_t)1 << 56;
  return (double)a * (double)b * (double)c < (double)most ? a * (b * c) : most;
}

static inline pcops_status count_slots(pcops_context* ctx, const pcops_cloud_pairs* pairs,
                                       int64_t k, int64_t* slots) {
  PCOPS_REQUIRE(ctx, !pairs->query.ptr.data && !pairs->points.ptr.data,
                "the drop-ins take padded clouds");
  PCOPS_TRY(validate_sizes(ctx, pairs->query.size, pairs->batch));
  PCOPS_TRY(validate_sizes(ctx, k, 0));
  *slots = elements(pairs->batch, pairs->query.size, k);
  return validate_real(ctx, pairs->dtype);
}

#endif
