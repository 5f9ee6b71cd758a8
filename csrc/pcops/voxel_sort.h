// Finds the distinct voxels among very many by a radix sort, whose passes stream through memory
// where a hash set would miss the cache. Rows that are not valid voxels are left out.
#ifndef PCOPS_VOXEL_SORT_H
#define PCOPS_VOXEL_SORT_H

#include "pcops/core.h"

// Whether `rows` voxels are merged faster by these functions than by pcops_link_voxels.
PCOPS_API bool pcops_voxel_sort_chosen(bool cuda, int64_t rows);

// box[0] is the lowest value of each column, and box[1] the complement (~) of the highest. Without
// a valid row, every word is above PCOPS_VOXEL_LIMIT.
typedef struct {
  int64_t rows;
  const int32_t* coords;  // (rows, 4)
  int32_t* box;           // (2, 4)
} pcops_voxel_box_args;

PCOPS_API pcops_status pcops_voxel_box(pcops_context* ctx, const pcops_voxel_box_args* args);

// Numbers the distinct voxels of a box in order of (batch, x, y, z).
typedef struct {
  int64_t rows;             // below 2^31
  int32_t low[4], high[4];  // of the box, which has fewer than 2^63 cells
  const int32_t* coords;    // (rows, 4)
  int32_t* numbers;         // (rows): each row's voxel, or -1
  int32_t* firsts;          // (rows), of which the first `count` hold each voxel's lowest row
  int32_t* count;           // (1)
} pcops_voxel_sort_args;

PCOPS_API pcops_status pcops_voxel_sort(pcops_context* ctx, const pcops_voxel_sort_args* args);

#endif
