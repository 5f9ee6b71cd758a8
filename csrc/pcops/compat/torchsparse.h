// The hashing, voxelization and map layouts of torchsparse 1.1 to 1.4.
#ifndef PCOPS_COMPAT_TORCHSPARSE_H
#define PCOPS_COMPAT_TORCHSPARSE_H

#include "pcops/core.h"

// torchsparse's hash of each voxel moved by each offset: 64-bit FNV-1a over the four columns as
// 32-bit words, with the top 4 bits folded onto the low 60.
typedef struct {
  int64_t n, k;
  const int32_t* coords;   // (n, 4)
  const int32_t* offsets;  // (k, 3), added to the first three columns; NULL for no move
  int64_t* out;            // (k, n)
} pcops_torchsparse_hash_args;

PCOPS_API pcops_status pcops_torchsparse_hash(pcops_context* ctx,
                                              const pcops_torchsparse_hash_args* args);

// Finds each query's first occurrence i among the keys. Without `values`, out is i, or -1 if there
// is none; with them, it is values[i] + 1, or 0.
typedef struct {
  int64_t n, m;            // n is below 2^31
  const int64_t* keys;     // (n)
  const int64_t* values;   // (n), or NULL
  const int64_t* queries;  // (m)
  int64_t* out;            // (m)
} pcops_torchsparse_find_args;

PCOPS_API pcops_status pcops_torchsparse_find(pcops_context* ctx,
                                              const pcops_torchsparse_find_args* args);

// Points in bins. A negative index is in no bin; one past the last bin is a fault.
//
//   pcops_torchsparse_count:  counts[v] = how many points have idx v
//   pcops_torchsparse_inverse_counts:  shares[i] = 1 / counts[idx[i]]; 0 in no bin, or if that
//   count is 0
typedef struct {
  int64_t n, bins;    // n is below 2^31
  pcops_indices idx;  // (n)
  int32_t* counts;    // (bins)
  pcops_dtype dtype;  // of `shares`: PCOPS_F32 or PCOPS_F64
  void* shares;       // (n)
} pcops_torchsparse_bins_args;

PCOPS_API pcops_status pcops_torchsparse_count(pcops_context* ctx,
                                               const pcops_torchsparse_bins_args* args);
PCOPS_API pcops_status pcops_torchsparse_inverse_counts(pcops_context* ctx,
                                                        const pcops_torchsparse_bins_args* args);

// The trilinear weights of the eight corners, z fastest, of the cell that holds points[i] / scale:
// 0 where `idx` is -1, and divided by their sum + 1e-8.
typedef struct {
  int64_t n, columns;  // the first three columns are x, y and z
  double scale;
  pcops_dtype dtype;   // PCOPS_F32 or PCOPS_F64
  const void* points;  // (n, columns)
  pcops_indices idx;   // (8, n)
  void* weights;       // (8, n)
} pcops_torchsparse_weights_args;

PCOPS_API pcops_status pcops_torchsparse_weights(pcops_context* ctx,
                                                 const pcops_torchsparse_weights_args* args);

// Turns voxels of pcops/voxels.h, and the table of the layer that made them, into torchsparse's.
// With j = kept[i], or i if there is no `kept`:
//
//   out_voxels[i] = (x, y, z) of voxels[j] times `stride`, then its batch index
//   out_table[k, i] = table[k', j], where k counts offsets with x fastest and k' with z fastest
//
// A j outside `voxels`, or a result that is not a valid voxel, is a fault.
typedef struct {
  int64_t n, m;
  int32_t stride[3], size[3];  // positive; K is the product of `size`
  const int32_t* voxels;       // (n, 4)
  const int32_t* table;        // (K, n), or NULL
  const int64_t* kept;         // (m), or NULL
  int32_t* out_voxels;         // (m, 4)
  int32_t* out_table;          // (K, m), or NULL like `table`
} pcops_torchsparse_regrid_args;

PCOPS_API pcops_status pcops_torchsparse_regrid(pcops_context* ctx,
                                                const pcops_torchsparse_regrid_args* args);

// out[p] = (table[offsets[p], rows[p]], rows[p]). A position outside the table is a fault.
typedef struct {
  int64_t k, n, pairs;
  const int32_t* table;    // (k, n)
  const int32_t* offsets;  // (pairs)
  const int32_t* rows;     // (pairs)
  int32_t* out;            // (pairs, 2)
} pcops_torchsparse_pairs_args;

PCOPS_API pcops_status pcops_torchsparse_pairs(pcops_context* ctx,
                                               const pcops_torchsparse_pairs_args* args);

#endif
