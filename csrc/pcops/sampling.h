// Furthest point sampling.
#ifndef PCOPS_SAMPLING_H
#define PCOPS_SAMPLING_H

#include "pcops/core.h"

enum { PCOPS_SAMPLING_MAX_POINTS = 1 << 30 };

// Each row of `out` opens with the cloud's starts, in order. Every later sample is the point, not
// yet taken, whose squared distance to the nearest sample is largest; ties go to the lowest index.
// A point with a non-finite coordinate is never taken, and -1 pads a row whose cloud runs out.
//
// A start that is -1 or not finite is skipped, so a cloud left with none opens on its first finite
// point. A start that repeats, or lies outside a cloud that is not empty, is a fault.
//
// With `ptr`, the clouds are packed: `points` is (rows, dims), and `n` is a bound on the largest
// cloud, such as `rows`. `starts` and `out` then hold rows of `points`, while `start` still counts
// within each cloud. With `sample_ptr` as well, `out` is (samples,) and is divided among the clouds
// as `ptr` divides the points; a cloud takes as many of its starts as it has room for. See
// pcops/clouds.h for what makes either a fault.
typedef struct {
  int64_t batch, n, dims, samples;
  pcops_dtype dtype;      // PCOPS_F32 or PCOPS_F64
  const void* points;     // (batch, n, dims)
  pcops_indices lengths;  // (batch,), optional
  pcops_indices starts;   // (batch, start_count), optional
  int64_t start_count;    // at most `samples`
  int64_t start;          // every cloud's one start if `starts` is left out
  int64_t* out;           // (batch, samples)
  int64_t rows;
  pcops_indices ptr, sample_ptr;  // (batch + 1,), optional
} pcops_furthest_point_sample_args;

PCOPS_API pcops_status pcops_furthest_point_sample(pcops_context* ctx,
                                                   const pcops_furthest_point_sample_args* args);

#endif
