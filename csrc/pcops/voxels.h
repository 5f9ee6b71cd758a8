// The geometry of sparse tensors: neighbour tables, and the voxels that a window reaches.
//
// A voxel is four int32: (batch, x, y, z). It is valid if 0 <= batch < PCOPS_VOXEL_LIMIT and
// -PCOPS_VOXEL_LIMIT <= x, y, z < PCOPS_VOXEL_LIMIT. Every count of voxels is below 2^31.
//
// An array of voxels may be padded, so that one CUDA graph serves clouds of any size. Its `live`
// then points to the number of rows, at its start, that are voxels. The other rows are not read,
// and neither read nor reach anything. A number above the array's size stands for 0.
#ifndef PCOPS_VOXELS_H
#define PCOPS_VOXELS_H

#include "pcops/core.h"

enum {
  PCOPS_VOXEL_LIMIT = 1 << 30,
  PCOPS_MAX_WINDOW_VOLUME = 1 << 15,
  PCOPS_MAX_WINDOW_STEP = 1 << 14,  // of a stride or a dilation
  PCOPS_MAX_WINDOW_PADDING = 1 << 29,
  PCOPS_MAX_COUNTED_LEVELS = 8,
};

// On each axis, voxel p reads stride * p - padding + dilation * j for j below `size`. The K
// offsets j are numbered with z fastest.
typedef struct {
  int32_t size[3], stride[3], padding[3], dilation[3];
} pcops_window;

// table[k, q] = the row of `coords` that queries[q] reads at offset k, or -1. It is a fault unless
// `coords` holds valid, distinct voxels.
typedef struct {
  int64_t rows, query_rows;
  pcops_window window;
  bool check_queries;      // likewise; otherwise any four words are a query
  const int32_t* coords;   // (rows, 4)
  const int32_t* queries;  // (query_rows, 4); a centred window of `coords` itself costs half
  int32_t* table;          // (K, query_rows)
  // Lets rows of `coords` be twins, which hold the same voxel. A query reads the first of them.
  bool duplicates;
  // With `duplicates` and `queries` = `coords`: at the offset that does not move, a row reads
  // itself.
  bool own_centre;
  const int32_t*
      shape;  // (3) on the host, or NULL: a row of `coords` outside [0, shape) is a fault
  const int64_t *live, *live_queries;  // each may be NULL; not together with `duplicates`
} pcops_voxel_table_args;

PCOPS_API pcops_status pcops_voxel_table(pcops_context* ctx, const pcops_voxel_table_args* args);

// The most voxels that one voxel reaches, or -1 if `window` is beyond the limits.
PCOPS_API int64_t pcops_voxel_fanout(const pcops_window* window, bool transposed);

// A row reaches the voxels that read it or, if `transposed`, those that it reads. A row that is
// not valid reaches none, and none reaches a voxel that is not valid.
typedef struct {
  int64_t rows;  // times the fanout, below 2^31
  pcops_window window;
  bool transposed;
  const int32_t* coords;  // (rows, 4)
  const int64_t* live;    // or NULL
} pcops_voxel_source;

// counts[0] = the number of voxels that `from` reaches, counts[1] = the number that those reach
// through the same window, and so on. More than one level needs a fanout of 1.
typedef struct {
  pcops_voxel_source from;
  int64_t levels;   // from 1 to PCOPS_MAX_COUNTED_LEVELS
  int32_t* counts;  // (levels)
  // (levels, 3) on the host, or NULL: only voxels within [0, shape) on each axis are reached.
  const int32_t* shapes;
} pcops_voxel_count_args;

PCOPS_API pcops_status pcops_voxel_count(pcops_context* ctx, const pcops_voxel_count_args* args);

// Lists the voxels that `from` reaches, sorted by (batch, x, y, z), and links them to its rows.
// It is a fault if `count` is wrong, or if a row would have reached a voxel that is not valid.
typedef struct {
  pcops_voxel_source from;
  int64_t count;  // from pcops_voxel_count
  bool checked;   // makes a fault of a row that is not valid, and of equal rows that reach a voxel
  int32_t* voxels;       // (count, 4)
  int32_t* table;        // (K, count): the lowest row that reaches each voxel at offset k, or -1
  int32_t* reverse;      // (K, rows): the voxel that each row reaches at offset k, or -1
  const int32_t* shape;  // (3) on the host, or NULL, as for pcops_voxel_count
  bool duplicates;       // equal rows are no fault, even if `checked`
  // Unless NULL, `count` is only a capacity, and this gets the number of voxels. They are padded
  // with -1; if they do not fit, all three arrays are.
  int64_t* live;
} pcops_link_voxels_args;

PCOPS_API pcops_status pcops_link_voxels(pcops_context* ctx, const pcops_link_voxels_args* args);

#endif
