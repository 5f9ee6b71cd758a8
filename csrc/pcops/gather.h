// Reading features at indices, and the gradients of doing so.
#ifndef PCOPS_GATHER_H
#define PCOPS_GATHER_H

#include "pcops/core.h"

// Each of `columns` output columns reads `neighbors` of a cloud's points. With i = idx[b, m, k]:
//
//   pcops_gather                  out[b, c, m] = sum over k of weight[b, m, k] * features[b, c, i]
//   pcops_gather_backward         out[b, c, n] = sum over i == n of weight[b, m, k] * grad[b, c, m]
//   pcops_gather_weight_backward  out[b, m, k] = sum over c of grad[b, c, m] * features[b, c, i]
//
// An array that a formula does not name is ignored. A term whose index is -1 is zero, whatever its
// weight and gradient hold; any other index outside [0, points) is a fault. Without `weight`,
// `neighbors` must be 1 and elements are copied: grouping is that, with M * K columns.
//
// `weight` and its gradient are double if `dtype` is PCOPS_F64 and float otherwise, as all sums
// are.
typedef struct {
  int64_t batch, channels;
  int64_t points;              // below 2^31
  int64_t columns, neighbors;  // each, and their product, below 2^31
  pcops_dtype dtype;           // any floating type
  pcops_indices idx;           // (batch, columns, neighbors)
  const void* weight;          // (batch, columns, neighbors), or NULL
  const void* features;        // (batch, channels, points)
  const void* grad;            // (batch, channels, columns)
  void* out;
  bool deterministic;  // pcops_gather_backward must sum in a fixed order; the others always do
  bool accumulate;     // pcops_gather_backward adds to what `out` holds
} pcops_gather_args;

PCOPS_API pcops_status pcops_gather(pcops_context* ctx, const pcops_gather_args* args);
PCOPS_API pcops_status pcops_gather_backward(pcops_context* ctx, const pcops_gather_args* args);
PCOPS_API pcops_status pcops_gather_weight_backward(pcops_context* ctx,
                                                    const pcops_gather_args* args);

#endif
