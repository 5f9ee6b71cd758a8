// Batch normalisation of (rows, channels) features, fused with a residual and a ReLU.
//
// Features are of any floating type. "Wide" arrays are float64 beside float64 features, and else
// float32. Results repeat bit for bit on one device, at any number of threads.
#ifndef PCOPS_BATCH_NORM_H
#define PCOPS_BATCH_NORM_H

#include "pcops/core.h"

// One value for each channel, of any floating type. `data` is NULL where it is left out.
typedef struct {
  void* data;
  pcops_dtype dtype;
} pcops_per_channel;

// Marks padding. A row that is not valid counts in no statistic or gradient, whatever it holds, and
// its output and its own gradient are 0. Both members are NULL where every row is valid. With a
// `count` alone, the valid rows are the first ones.
typedef struct {
  const uint8_t* valid;  // (rows), nonzero or zero
  const int64_t* count;  // how many are valid
} pcops_row_mask;

// Each channel's mean and biased variance; both are 0 if there are no rows.
//
// With two rows or more, `batches` goes up by one, and the running statistics move by the fraction
// `momentum` towards the mean and the unbiased variance. A negative `momentum` is 1 / batches.
typedef struct {
  int64_t rows, channels;
  pcops_dtype dtype;
  const void* in;
  void *mean, *variance;                             // wide
  pcops_per_channel running_mean, running_variance;  // optional, together with `batches`
  int64_t* batches;
  double momentum;
  pcops_row_mask mask;
} pcops_batch_statistics_args;

// out = relu((in - mean) / sqrt(variance + eps) * weight + bias + residual)
typedef struct {
  int64_t rows, channels;
  pcops_dtype dtype;
  bool relu;
  double eps;
  pcops_per_channel mean, variance;
  pcops_per_channel weight, bias;  // optional
  const void* in;
  const void* residual;  // optional
  void* out;
  pcops_row_mask mask;
} pcops_batch_norm_args;

// The gradients of the call `forward`, whose `residual` is not read.
//
// If it had both a residual and a ReLU, give its `out` and a `grad_residual`. Otherwise leave both
// NULL: the ReLU's input is computed again, or the residual's gradient is `grad_out` itself.
typedef struct {
  pcops_batch_norm_args forward;
  bool own_statistics;  // the mean and variance are those of `in`, and so depend on it
  const void* grad_out;
  void *grad_in, *grad_residual;
  void *grad_weight, *grad_bias;  // wide
} pcops_batch_norm_backward_args;

PCOPS_API pcops_status pcops_batch_statistics(pcops_context* ctx,
                                              const pcops_batch_statistics_args* args);
PCOPS_API pcops_status pcops_batch_norm(pcops_context* ctx, const pcops_batch_norm_args* args);
PCOPS_API pcops_status pcops_batch_norm_backward(pcops_context* ctx,
                                                 const pcops_batch_norm_backward_args* args);

#endif
