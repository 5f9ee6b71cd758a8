// Sparse convolution over a neighbour table, and the conversions between forms of that table.
#ifndef PCOPS_SPARSE_CONV_H
#define PCOPS_SPARSE_CONV_H

#include "pcops/core.h"

// Output row o reads input row table[k][o] at kernel offset k, or nothing where that is -1. Any
// other value outside [0, rows_in) is PCOPS_FAULT_PAIR, and reads nothing.
typedef struct {
  int64_t offsets;            // from 1 to PCOPS_MAX_OFFSETS
  int64_t rows_in, rows_out;  // at most PCOPS_MAX_ROWS
  const int32_t* table;       // (offsets, rows_out)
  // The caller's promise that table[k][o] = i exactly when table[offsets - 1 - k][i] = o.
  bool symmetric;
} pcops_neighbor_table;

enum {
  PCOPS_MAX_OFFSETS = 1 << 15,
  PCOPS_MAX_ROWS = INT32_MAX - 65535,
  PCOPS_MAX_CHANNELS = 1 << 20
};

// out[o] = relu(bias + residual[o] + the sum over k of feats[table[k][o]] @ weight[k]).
//
// Sums run in float32 or wider and are rounded once. A row's result depends on its own neighbours
// alone, bit for bit, as long as the weights are finite.
//
// With `adjoint`, each weight[k] is stored as (channels_out, channels_in), and a symmetric table
// takes weight[offsets - 1 - k] at offset k. Given the reverse table, or the symmetric one itself,
// that is the gradient of the features.
typedef struct {
  pcops_neighbor_table map;
  const int32_t* plan;  // CUDA only: from pcops_sparse_plan for this map
  int64_t channels_in, channels_out;
  pcops_dtype dtype;  // of feats, residual and out
  // Each is `dtype`, or PCOPS_F32 beside a half type. Such weights are rounded to `dtype` first.
  pcops_dtype weight_dtype, bias_dtype;
  const void* feats;     // (rows_in, channels_in)
  const void* weight;    // (offsets, channels_in, channels_out)
  const void* bias;      // (channels_out), or NULL
  const void* residual;  // (rows_out, channels_out), or NULL
  void* out;             // (rows_out, channels_out)
  bool adjoint;
  bool relu;  // keeps NaN
  bool tf32;  // lets a GPU multiply float32 with 10 bits of mantissa
  // The weight's last dimension is stored first: (channels_out, offsets, channels_in), and the
  // same memory serves the `adjoint`.
  bool outputs_first;
} pcops_sparse_conv_args;

PCOPS_API pcops_status pcops_sparse_conv(pcops_context* ctx, const pcops_sparse_conv_args* args);

// grad_weight[k] = the sum over o of feats[table[k][o]]^T @ grad_out[o], in a fixed order.
typedef struct {
  pcops_neighbor_table map;
  const int32_t* pairs;  // CUDA only: from pcops_sparse_pairs for this map
  int64_t channels_in, channels_out;
  pcops_dtype dtype;         // of feats and grad_out
  pcops_dtype weight_dtype;  // `dtype`, or PCOPS_F32 beside a half type
  const void* feats;         // (rows_in, channels_in)
  const void* grad_out;      // (rows_out, channels_out)
  void* grad_weight;         // (offsets, channels_in, channels_out)
  bool tf32;
  bool outputs_first;  // grad_weight is (channels_out, offsets, channels_in)
} pcops_sparse_weight_grad_args;

PCOPS_API pcops_status pcops_sparse_weight_grad(pcops_context* ctx,
                                                const pcops_sparse_weight_grad_args* args);

// What can be derived from a table, once for all the convolutions that use it.
//
//   pcops_sparse_reverse:  out (offsets, rows_in) has out[k][i] = o where table[k][o] = i, else -1.
//                          An input row twice in one offset is PCOPS_FAULT_REPEATED_PAIR.
//   pcops_sparse_plan:     CUDA only. out is pcops_sparse_plan_size opaque words, 16-byte aligned.
//   pcops_sparse_pairs:    CUDA only. out is pcops_sparse_pairs_size opaque words, 16-byte aligned.
typedef struct {
  pcops_neighbor_table map;
  int32_t* out;
} pcops_sparse_derive_args;

PCOPS_API pcops_status pcops_sparse_reverse(pcops_context* ctx,
                                            const pcops_sparse_derive_args* args);
PCOPS_API pcops_status pcops_sparse_plan(pcops_context* ctx, const pcops_sparse_derive_args* args);
PCOPS_API pcops_status pcops_sparse_pairs(pcops_context* ctx, const pcops_sparse_derive_args* args);
PCOPS_API int64_t pcops_sparse_plan_size(const pcops_neighbor_table* map);
PCOPS_API int64_t pcops_sparse_pairs_size(const pcops_neighbor_table* map);

// The table of a list of (input row, output row) pairs: counts[0] pairs of offset 0, then those of
// offset 1, and so on. With `swapped` the columns are (output row, input row). A row out of range
// is PCOPS_FAULT_PAIR, and an output row twice in one offset is PCOPS_FAULT_REPEATED_PAIR.
typedef struct {
  int64_t offsets, rows_in, rows_out, pair_count;
  pcops_indices pairs;   // (pair_count, 2)
  pcops_indices counts;  // (offsets), in host memory on either device; they add up to pair_count
  bool swapped;
  int32_t* table;  // (offsets, rows_out)
} pcops_sparse_table_args;

PCOPS_API pcops_status pcops_sparse_table(pcops_context* ctx, const pcops_sparse_table_args* args);

#endif
