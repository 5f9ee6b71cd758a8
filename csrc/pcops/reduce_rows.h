// Sums, means and maxima of feature rows: pooling, and the moves between points and voxels.
#ifndef PCOPS_REDUCE_ROWS_H
#define PCOPS_REDUCE_ROWS_H

#include "pcops/core.h"

typedef enum {
  PCOPS_ROWS_SUM,            // each term times its entry's weight, if there are weights
  PCOPS_ROWS_MEAN,           // writes `record` (rows_out): the number of terms
  PCOPS_ROWS_MAX,            // writes `record` (rows_out, channels): the winning entry, or -1
  PCOPS_ROWS_MEAN_BACKWARD,  // a sum of terms divided by `record` (rows_in)
  PCOPS_ROWS_MAX_BACKWARD,   // a sum of the terms whose entry is in `record` (rows_in, channels)
  PCOPS_ROWS_MAX_REVERSED,   // the same, gathering through the reverse of a gathering table
} pcops_rows_mode;

// Entry e = k * width + r of `table` (depth, width) links row r to row table[e], unless that is -1.
//
//   gathering:   width = rows_out, and in[table[e]] is a term of out[r]
//   scattering:  width = rows_in, and in[r] is a term of out[table[e]]
//
// Each is the other's transpose, so a backward pass flips `scatter`. Scattering has to sort the
// entries: where a table has a reverse (pcops_sparse_reverse), gathering through that is faster.
//
// A row with no terms is 0. Among equal maxima the lowest entry wins, and NaN beats any number.
// Results repeat bit for bit. The rows and the entries are each fewer than 2^31. With no channels,
// nothing is written.
typedef struct {
  int64_t rows_in, rows_out, channels, depth;
  bool scatter;
  pcops_rows_mode mode;
  pcops_dtype dtype;    // of `in` and `out`: any floating type
  const void* in;       // (rows_in, channels)
  pcops_indices table;  // (depth, width)
  const void* weights;  // (depth, width) or NULL: float64 beside float64 features, else float32
  int32_t* record;
  void* out;  // (rows_out, channels)
} pcops_reduce_rows_args;

PCOPS_API pcops_status pcops_reduce_rows(pcops_context* ctx, const pcops_reduce_rows_args* args);

#endif
