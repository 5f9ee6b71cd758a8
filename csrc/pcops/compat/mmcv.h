// mmcv's furthest point sampling from a matrix of distances.
#ifndef PCOPS_COMPAT_MMCV_H
#define PCOPS_COMPAT_MMCV_H

#include "pcops/core.h"

// Sampling under any dissimilarity. The first sample is 0; each later one has the largest minimum
// over the rows of the samples so far, with ties in the order of pointnet2.h for 1024 threads. NaN
// entries are ignored. Nothing is excluded, so indices repeat once every minimum has fallen to the
// diagonal's value. With no points, every sample is -1.
typedef struct {
  int64_t batch, n, samples;
  pcops_dtype dtype;  // PCOPS_F32 or PCOPS_F64
  const void* dist;   // (batch, n, n)
  int64_t* out;       // (batch, samples)
} pcops_mmcv_sample_with_dist_args;

PCOPS_API pcops_status pcops_mmcv_sample_with_dist(pcops_context* ctx,
                                                   const pcops_mmcv_sample_with_dist_args* args);

#endif
