// What the entry points of the sampling operators share.
#ifndef PCOPS_API_SAMPLING_H
#define PCOPS_API_SAMPLING_H

#include "api/dispatch.h"
#include "pcops/sampling.h"

static inline pcops_status validate_sampling(pcops_context* ctx, int64_t batch, int64_t n,
                                             int64_t samples) {
  PCOPS_REQUIRE(ctx, batch >= 0 && batch <= INT32_MAX, "B must be below 2^31");
  PCOPS_REQUIRE(ctx, n >= 0 && n <= PCOPS_SAMPLING_MAX_POINTS, "N must be at most 2^30");
  PCOPS_REQUIRE(ctx, samples >= 0 && samples <= INT32_MAX, "num_samples must be below 2^31");
  return PCOPS_OK;
}

// The two halves of pcops_furthest_point_sample, for an operator that also reads the clouds'
// bounds. The first checks the sizes, and replaces `ptr` and `sample_ptr` as pcops_open_clouds
// does.
pcops_status pcops_open_sampling(pcops_context* ctx, pcops_furthest_point_sample_args* args);
pcops_status pcops_sample_opened(pcops_context* ctx, const pcops_furthest_point_sample_args* args);

#endif
