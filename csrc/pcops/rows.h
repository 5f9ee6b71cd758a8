// Row features (rows, channels): gathering, the gradient of weights, and segments. Their sums and
// extremes are in reduce_rows.h. Rows and entries are each fewer than 2^31 - 1.
#ifndef PCOPS_ROWS_H
#define PCOPS_ROWS_H

#include "pcops/core.h"

// out[r] = in[idx[r]], or zeros where idx[r] is -1. Elements of any type are copied bit for bit.
//
// With `centres`, which needs float32 or float64, every `group` rows of `out` share a centre. It is
// subtracted from their first `centre_channels` channels, except where idx is -1.
typedef struct {
  int64_t rows_in, rows_out, channels;
  pcops_dtype dtype;
  const void* in;     // (rows_in, channels)
  pcops_indices idx;  // (rows_out)
  void* out;          // (rows_out, channels)
  int64_t group, centre_channels;
  const void* centres;  // (rows_out / group, centre_channels) or NULL
} pcops_gather_rows_args;

// The gradient of pcops_reduce_rows' weights: for each entry of `table`, the dot product of the row
// of `named` that it names with its own row of `own`. It is 0 where the entry is -1.
typedef struct {
  int64_t rows, width, depth, channels;
  bool row_major;       // `table` and `out` are (width, depth)
  pcops_dtype dtype;    // any floating type
  const void* named;    // (rows, channels)
  const void* own;      // (width, channels)
  pcops_indices table;  // (depth, width)
  void* out;            // (depth, width): float64 beside float64 features, else float32
} pcops_row_products_args;

// The segment of each row, where segment i holds rows ptr[i] to ptr[i + 1] - 1.
//
// `ptr` must not fall, and must run from 0 to `rows` unless `partial`; a row outside all segments
// gets -1. Anything else is a fault, after which `out` still holds only segments and -1.
typedef struct {
  int64_t rows, segments;
  pcops_indices ptr;  // (segments + 1)
  bool partial;
  int32_t* out;  // (rows), or NULL to only check `ptr`
} pcops_segment_index_args;

// The softmax of each channel over the rows of each segment or, given `grad`, its gradient with
// respect to `in`. A row of segment -1 is 0. A segment's channel is NaN throughout if it holds NaN
// or +inf, or only -inf. Results repeat bit for bit.
typedef struct {
  int64_t rows, segments, channels;
  pcops_dtype dtype;    // any floating type
  const void* in;       // (rows, channels)
  const void* grad;     // (rows, channels) or NULL
  pcops_indices index;  // (rows): each row's segment, unless `ptr` is given
  pcops_indices ptr;    // (segments + 1), from 0 to `rows`
  void* out;            // (rows, channels)
} pcops_segment_softmax_args;

PCOPS_API pcops_status pcops_gather_rows(pcops_context* ctx, const pcops_gather_rows_args* args);
PCOPS_API pcops_status pcops_row_products(pcops_context* ctx, const pcops_row_products_args* args);
PCOPS_API pcops_status pcops_segment_index(pcops_context* ctx,
                                           const pcops_segment_index_args* args);
PCOPS_API pcops_status pcops_segment_softmax(pcops_context* ctx,
                                             const pcops_segment_softmax_args* args);

#endif
