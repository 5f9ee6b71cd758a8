// The geometry of sparse tensors: neighbour tables, and the voxels that a window reaches.
//
// A voxel is four int32: (batch, x, y, z). It is valid if 0 <= batch < PCOPS_VOXEL_LIMIT and
// -PCOPS_VOXEL_LIMIT <= x, y, z < PCOPS_VOXEL_LIMIT. Every count of voxels is below 2^31.
#ifndef PCOPS_VOXELS_H
#define PCOPS_VOXELS_H

#include "pcops/core.h"

enum {
  PCOPS_VOXEL_LIMIT = 1 << 30,
  PCOPS_MAX_WINDOW_VOLUME = 1 << 15,
  PCOPS_MAX_WINDOW_STEP = 1 << 14,  // of a stride or a dilation
  PCOPS_MAX_WINDOW_PADDING = 1 << 29,
};

// On each axis, voxel p reads stride * p - padding + dilation * j for j below `size`. The K
// offsets j are numbered with z fastest.
typedef struct {
  int32_t size[3], stride[3], padding[3], dilation[3];
} pcops_window;

// Which arrays must hold valid, distinct voxels; any other is a fault. In an unchecked array any
// four words are a voxel, and the lowest row stands for its duplicates.
typedef enum { PCOPS_UNCHECKED, PCOPS_CHECK_COORDS, PCOPS_CHECK_BOTH } pcops_voxel_checks;

// table[k, q] = the row of `coords` that queries[q] reads at offset k, or -1.
typedef struct {
  int64_t rows, query_rows;
  pcops_window window;
  pcops_voxel_checks checks;
  const int32_t* coords;   // (rows, 4)
  const int32_t* queries;  // (query_rows, 4); a centred window of `coords` itself costs half
  int32_t* table;          // (K, query_rows)
} pcops_voxel_table_args;

PCOPS_API pcops_status pcops_voxel_table(pcops_context* ctx, const pcops_voxel_table_args* args);

// How many voxels there are, and their inclusive bounds.
typedef struct {
  int32_t count, low[4], high[4];
} pcops_voxel_summary;

// The most voxels that one voxel reaches, or -1 if `window` is beyond the limits.
PCOPS_API int64_t pcops_voxel_fanout(const pcops_window* window, bool transposed);

// Finds the voxels that read a valid row of `coords` or, if `transposed`, that such a row reads.
// The first `summary->count` entries of `found` are rows of `candidates` that hold each of them
// once, in no fixed order. One that is not valid is a fault.
typedef struct {
  int64_t rows;
  pcops_window window;
  bool transposed;
  const int32_t* coords;         // (rows, 4)
  int32_t* candidates;           // (fanout * rows, 4)
  int32_t* found;                // (fanout * rows)
  pcops_voxel_summary* summary;  // on the device
} pcops_voxel_reach_args;

PCOPS_API pcops_status pcops_voxel_reach(pcops_context* ctx, const pcops_voxel_reach_args* args);

// Writes the voxels that pcops_voxel_reach found in order of (batch, x, y, z).
typedef struct {
  int64_t candidate_rows;
  pcops_voxel_summary summary;
  const int32_t* candidates;  // (candidate_rows, 4)
  const int32_t* found;       // (summary.count)
  int32_t* sorted;            // (summary.count, 4)
} pcops_voxel_sort_args;

PCOPS_API pcops_status pcops_voxel_sort(pcops_context* ctx, const pcops_voxel_sort_args* args);

#endif
