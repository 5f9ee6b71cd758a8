// What batch normalisation does once for each channel, after the sums over the rows.
#ifndef PCOPS_COMMON_ROWS_BATCH_NORM_H
#define PCOPS_COMMON_ROWS_BATCH_NORM_H

#include <math.h>

#include "common/base.h"
#include "pcops/batch_norm.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define HALF_FROM_BITS(type, bits) \
  ((type) == PCOPS_F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float((bits) << 16))
#define HALF_TO_BITS(type, x)                              \
  ((type) == PCOPS_F16 ? __half_as_ushort(__float2half(x)) \
                       : __bfloat16_as_ushort(__float2bfloat16(x)))
#define PER_CHANNEL static __device__ __forceinline__
#else
#include "cpu/base/half.h"
#define HALF_FROM_BITS(type, bits) ((type) == PCOPS_F16 ? widen_f16(bits) : widen_bf16(bits))
#define HALF_TO_BITS(type, x) ((type) == PCOPS_F16 ? narrow_f16(x) : narrow_bf16(x))
#define PER_CHANNEL PCOPS_INLINE
#endif

PER_CHANNEL double channel_value(pcops_per_channel values, int64_t c, double absent) {
  if (!values.data) return absent;
  if (values.dtype == PCOPS_F32) return ((const float*)values.data)[c];
  if (values.dtype == PCOPS_F64) return ((const double*)values.data)[c];
  return HALF_FROM_BITS(values.dtype, ((const uint16_t*)values.data)[c]);
}

PER_CHANNEL void set_channel_value(void* data, pcops_dtype dtype, int64_t c, double value) {
  if (dtype == PCOPS_F32) {
    ((float*)data)[c] = (float)value;
  } else if (dtype == PCOPS_F64) {
    ((double*)data)[c] = value;
  } else {
    ((uint16_t*)data)[c] = HALF_TO_BITS(dtype, (float)value);
  }
}

PER_CHANNEL pcops_dtype wide_type(pcops_dtype dtype) {
  return dtype == PCOPS_F64 ? PCOPS_F64 : PCOPS_F32;
}

PER_CHANNEL void move_towards(pcops_per_channel running, int64_t c, double value, double step) {
  const double moved = (1 - step) * channel_value(running, c, 0) + step * value;
  set_channel_value(running.data, running.dtype, c, moved);
}

PCOPS_INLINE bool is_padding(pcops_row_mask mask, int64_t row) {
  return mask.valid ? !mask.valid[row] : mask.count && row >= *mask.count;
}

PCOPS_INLINE int64_t valid_rows(pcops_row_mask mask, int64_t rows) {
  return mask.count ? pcops_clamp(*mask.count, 0, rows) : rows;
}

PCOPS_INLINE bool tracks_batch(const pcops_batch_statistics_args* a) {
  return a->batches && valid_rows(a->mask, a->rows) > 1;
}

// Some values of one channel: the sums of their distances from `centre`, and of those squared. The
// variance is a difference of the two, which cancels unless the centre is near their mean.
typedef struct __attribute__((aligned(16))) {
  double count, centre, sum, squares;
} moments;

// Adds `part` to `total`, about the total's centre.
PCOPS_INLINE void add_moments(moments* total, moments part) {
  const double shift = part.centre - total->centre;
  total->count += part.count;
  total->sum += part.sum + part.count * shift;
  total->squares += part.squares + shift * (2 * part.sum + part.count * shift);
}

// No values, about the mean of `total`. Parts are added up twice: first to find this centre.
PCOPS_INLINE moments about_mean(moments total) {
  const moments empty = {0, total.count > 0 ? total.centre + total.sum / total.count : 0, 0, 0};
  return empty;
}

// `batches` counts this one already.
PER_CHANNEL void finish_statistics(const pcops_batch_statistics_args* a, int64_t c, moments total) {
  const double rows = total.count > 1 ? total.count : 1, shift = total.sum / rows;
  const double mean = total.centre + shift;
  const double spread = total.squares / rows - shift * shift, variance = spread < 0 ? 0 : spread;
  set_channel_value(a->mean, wide_type(a->dtype), c, mean);
  set_channel_value(a->variance, wide_type(a->dtype), c, variance);
  if (!tracks_batch(a) || rows < 2) return;
  const double step = a->momentum < 0 ? 1 / (double)*a->batches : a->momentum;
  move_towards(a->running_mean, c, mean, step);
  move_towards(a->running_variance, c, variance * rows / (rows - 1), step);
}

// With g the gradient behind the ReLU, grad_in = (g - offset - (in - mean) * slope) * scale.
typedef struct {
  double offset, slope;
} gradient_terms;

// The sums are of g and of g * (in - mean).
PER_CHANNEL gradient_terms finish_gradients(const pcops_batch_norm_backward_args* a, int64_t c,
                                            double sum, double moment) {
  const pcops_batch_norm_args* f = &a->forward;
  const double spread = channel_value(f->variance, c, 1) + f->eps;
  set_channel_value(a->grad_bias, wide_type(f->dtype), c, sum);
  set_channel_value(a->grad_weight, wide_type(f->dtype), c, f->rows ? moment / sqrt(spread) : 0);
  gradient_terms terms = {0, 0};
  if (a->own_statistics) {
    const double rows = (double)valid_rows(f->mask, f->rows);
    terms.offset = sum / rows;
    terms.slope = moment / (spread * rows);
  }
  return terms;
}

// The second pass of a backward call reads the gradient that the first has put behind the ReLU.
PCOPS_INLINE pcops_batch_norm_backward_args second_pass(const pcops_batch_norm_backward_args* a) {
  pcops_batch_norm_backward_args next = *a;
  if (a->grad_residual) {
    next.grad_out = a->grad_residual;
    next.forward.relu = false;
  }
  return next;
}

#endif
