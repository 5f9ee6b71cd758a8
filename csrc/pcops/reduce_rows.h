// Sums, means and extremes of feature rows: pooling, interpolation, and reductions of segments.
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
  PCOPS_ROWS_MIN,            // as PCOPS_ROWS_MAX, and with the same backward modes
} pcops_rows_mode;

// Entry e = k * width + r of `table` (depth, width) links row r to row table[e], unless that is -1.
//
//   gathering:   width = rows_out, and in[table[e]] is a term of out[r]
//   scattering:  width = rows_in, and in[r] is a term of out[table[e]]
//
// Each is the other's transpose, so a backward pass flips `scatter`. Scattering has to sort the
// entries: where a table has a reverse (pcops_sparse_reverse), gathering through that is faster.
//
// When scattering at depth 1, `ptr` may stand for the table, and needs no sort: out[i] reduces rows
// ptr[i] to ptr[i + 1] - 1. It must not fall, and must run from 0 to rows_in unless `partial`.
// Anything else is a fault, and leaves the outputs undefined.
//
// A row with no terms is 0. Among equal extremes the lowest entry wins, and NaN beats any number.
// Results repeat bit for bit. The rows and the entries are each fewer than 2^31. With no channels,
// nothing is written. A forward mode writes `record` only if it is given.
//
// Scattering without weights also takes PCOPS_I64 in the forward modes. Sums wrap around, and means
// round down.
typedef struct {
  int64_t rows_in, rows_out, channels, depth;
  bool scatter;
  pcops_rows_mode mode;
  pcops_dtype dtype;    // of `in` and `out`: any floating type, or PCOPS_I64
  const void* in;       // (rows_in, channels)
  pcops_indices table;  // (depth, width)
  const void* weights;  // (depth, width) or NULL: float64 beside float64 features, else float32
  int32_t* record;
  void* out;          // (rows_out, channels)
  bool row_major;     // `table` and `weights` are (width, depth), and e = r * depth + k
  pcops_indices ptr;  // (rows_out + 1), optional
  bool partial;       // rows before ptr[0] and from ptr[rows_out] on are left out
  bool unordered;     // the result need not repeat bit for bit
} pcops_reduce_rows_args;

PCOPS_API pcops_status pcops_reduce_rows(pcops_context* ctx, const pcops_reduce_rows_args* args);

#endif
