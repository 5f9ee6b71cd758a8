// Sparse convolution in narrow groups of channels, down to one channel each (depthwise).
#ifndef PCOPS_GROUPED_CONV_H
#define PCOPS_GROUPED_CONV_H

#include "pcops/sparse_conv.h"

// Output channel c belongs to group c / width_out, and reads that group's `width_in` inputs.
// Parameters and their gradients are float32, or float64 beside float64 features.
typedef struct {
  pcops_neighbor_table map;
  int64_t groups, width_in, width_out;  // from 1, with at most PCOPS_MAX_CHANNELS on each side
  pcops_dtype dtype;
  const void* feats;  // (rows_in, groups * width_in)
} pcops_grouped_layer;

// As pcops_sparse_conv within each group.
typedef struct {
  pcops_grouped_layer layer;
  const void* weight;    // (offsets, width_in, groups * width_out)
  const void* bias;      // (groups * width_out), or NULL
  const void* residual;  // like `out`, or NULL
  void* out;             // (rows_out, groups * width_out)
  bool relu;
} pcops_grouped_conv_args;

PCOPS_API pcops_status pcops_grouped_conv(pcops_context* ctx, const pcops_grouped_conv_args* args);

// As pcops_sparse_weight_grad within each group.
typedef struct {
  pcops_grouped_layer layer;
  const void* grad_out;  // (rows_out, groups * width_out)
  void* grad_weight;     // (offsets, width_in, groups * width_out)
} pcops_grouped_weight_grad_args;

PCOPS_API pcops_status pcops_grouped_weight_grad(pcops_context* ctx,
                                                 const pcops_grouped_weight_grad_args* args);

#endif
