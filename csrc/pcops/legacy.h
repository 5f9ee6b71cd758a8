// The small steps that turn this library's results into those of older extensions.
#ifndef PCOPS_LEGACY_H
#define PCOPS_LEGACY_H

#include "pcops/core.h"

// The old furthest point sampling breaks ties by the order of its reduction tree: with T the
// largest power of two up to both n and `threads`, the smallest bit-reversed k mod T wins, then the
// smallest k. Sampling `ranked`, the cloud in that order, with ties to the lowest index is the
// same.
//
//   pcops_legacy_rank:    fills `ranked` from `points`. With `skip_origin`, every point but the
//                         first whose squared norm is at most 0.001 becomes NaN.
//   pcops_legacy_unrank:  turns `picks`, the samples of `ranked`, into `out`, indices of `points`.
//                         From the first pick that is -1 or coincides with an earlier one, `out`
//                         repeats the best-ranked point that may be sampled, or 0 if none may.
typedef struct {
  int64_t batch, n, m;  // n is below 2^31
  int threads;          // from 1 to 1024
  bool skip_origin;
  pcops_dtype dtype;     // PCOPS_F32 or PCOPS_F64
  const void* points;    // (batch, n, 3)
  void* ranked;          // (batch, n, 3)
  const int64_t* picks;  // (batch, m)
  int32_t* out;          // (batch, m)
} pcops_legacy_fps_args;

PCOPS_API pcops_status pcops_legacy_rank(pcops_context* ctx, const pcops_legacy_fps_args* args);
PCOPS_API pcops_status pcops_legacy_unrank(pcops_context* ctx, const pcops_legacy_fps_args* args);

typedef enum {
  PCOPS_PAD_ZERO,           // a missing neighbour becomes 0
  PCOPS_PAD_FIRST,          // it becomes its row's first, or 0 in an empty row
  PCOPS_PAD_FIRST_OR_KEEP,  // likewise, but an empty row of `out` is left as it is
} pcops_padding;

// Narrows rows of neighbours to int32, and replaces their negative entries.
typedef struct {
  int64_t rows, k;
  pcops_padding padding;
  const int64_t* in;  // (rows, k)
  int32_t* out;       // (rows, k)
} pcops_legacy_pad_args;

PCOPS_API pcops_status pcops_legacy_pad(pcops_context* ctx, const pcops_legacy_pad_args* args);

// torchsparse's hash of each voxel moved by each offset: 64-bit FNV-1a over the four columns as
// 32-bit words, with the top 4 bits folded onto the low 60.
typedef struct {
  int64_t n, k;
  const int32_t* coords;   // (n, 4)
  const int32_t* offsets;  // (k, 3), added to the first three columns; NULL for no move
  int64_t* out;            // (k, n)
} pcops_legacy_hash_args;

PCOPS_API pcops_status pcops_legacy_hash(pcops_context* ctx, const pcops_legacy_hash_args* args);

// Finds each query's first occurrence i among the keys. Without `values`, out is i, or -1 if there
// is none; with them, it is values[i] + 1, or 0.
typedef struct {
  int64_t n, m;            // n is below 2^31
  const int64_t* keys;     // (n)
  const int64_t* values;   // (n), or NULL
  const int64_t* queries;  // (m)
  int64_t* out;            // (m)
} pcops_legacy_find_args;

PCOPS_API pcops_status pcops_legacy_find(pcops_context* ctx, const pcops_legacy_find_args* args);

// Points in bins. A negative index is in no bin; one past the last bin is a fault.
//
//   pcops_legacy_count:  counts[v] = how many points have idx v
//   pcops_legacy_share:  shares[i] = 1 / counts[idx[i]]; 0 in no bin, or if that count is 0
typedef struct {
  int64_t n, bins;    // n is below 2^31
  pcops_indices idx;  // (n)
  int32_t* counts;    // (bins)
  pcops_dtype dtype;  // of `shares`: PCOPS_F32 or PCOPS_F64
  void* shares;       // (n)
} pcops_legacy_bins_args;

PCOPS_API pcops_status pcops_legacy_count(pcops_context* ctx, const pcops_legacy_bins_args* args);
PCOPS_API pcops_status pcops_legacy_share(pcops_context* ctx, const pcops_legacy_bins_args* args);

// out[p] = (table[offsets[p], rows[p]], rows[p]). A position outside the table is a fault.
typedef struct {
  int64_t k, n, pairs;
  const int32_t* table;    // (k, n)
  const int32_t* offsets;  // (pairs)
  const int32_t* rows;     // (pairs)
  int32_t* out;            // (pairs, 2)
} pcops_legacy_pairs_args;

PCOPS_API pcops_status pcops_legacy_pairs(pcops_context* ctx, const pcops_legacy_pairs_args* args);

#endif
