// The steps of pcops_voxel_table.
//
// The window is cut into boxes of a brick's size. For each query and box a filter names the few
// neighbours that may exist, and only those are searched for in a set.
#ifndef PCOPS_COMMON_VOXELS_TABLE_H
#define PCOPS_COMMON_VOXELS_TABLE_H

#include "common/voxels/filter.h"

typedef struct {
  pcops_voxel_table_args args;
  voxel_set coords, queries;  // `queries` has no buckets unless it must be checked
  voxel_filter filter;
  int volume;
  // If p reads q at offset k, q reads p at offset K - 1 - k: only the first half is searched.
  bool mirrored;
  int searched;  // offsets
  pcops_fault_flag fault;
  voxel_grid grid;
  int centre;          // the offset at which a row reads itself rather than its first twin, or -1
  uint32_t* distinct;  // turns 0 when twins are met
} table_job;

// The offset that does not move, or -1.
static inline int window_centre(const pcops_window* w) {
  int centre = 0;
  for (int i = 0; i < 3; i++) {
    const int32_t j = w->padding[i] / w->dilation[i];
    if (w->stride[i] != 1 || j * w->dilation[i] != w->padding[i] || j >= w->size[i]) return -1;
    centre = centre * w->size[i] + j;
  }
  return centre;
}

static inline table_job table_job_for(const pcops_context* ctx, const pcops_voxel_table_args* a) {
  const pcops_window* w = &a->window;
  const bool own =
      a->queries == a->coords && a->query_rows == a->rows && a->live == a->live_queries;
  const uint32_t groups = (uint32_t)(a->rows / 8 + 1);  // clears one bit in 32
  table_job job = {*a,
                   voxel_set_for(a->coords, a->rows),
                   voxel_set_for(a->queries, a->query_rows),
                   {NULL, groups, {w->dilation[0], w->dilation[1], w->dilation[2]}},
                   w->size[0] * w->size[1] * w->size[2],
                   own && (!a->duplicates || a->own_centre),
                   0,
                   ctx->fault,
                   voxel_grid_of(a->shape),
                   a->own_centre ? window_centre(w) : -1,
                   NULL};
  if (own || !a->check_queries) job.queries.buckets = 0;
  for (int i = 0; i < 3; i++) {
    job.mirrored = job.mirrored && w->size[i] % 2 == 1 && w->stride[i] == 1 &&
                   w->padding[i] == w->dilation[i] * (w->size[i] / 2);
  }
  job.searched = job.mirrored ? job.volume / 2 : job.volume;
  return job;
}

// Places both sets, the filter and `distinct` in one run, in which the caller must set every bit.
static inline pcops_status table_job_allocate(pcops_context* ctx, table_job* job, size_t* bytes) {
  const int64_t first = voxel_set_slots(&job->coords);
  const int64_t both = first + voxel_set_slots(&job->queries);
  const int64_t all = both + 2 * (int64_t)job->filter.groups * GROUP_WORDS + 1;
  PCOPS_TRY_ALLOCATE(ctx, job->coords.slots, all);
  job->queries.slots = job->coords.slots + first;
  job->filter.words = (uint64_t*)(job->coords.slots + both);
  job->distinct = job->coords.slots + all - 1;
  *bytes = (size_t)all * sizeof(uint32_t);
  return PCOPS_OK;
}

PCOPS_INLINE int64_t table_live(const table_job* job, bool query) {
  const pcops_voxel_table_args* a = &job->args;
  return query ? live_rows(a->live_queries, a->query_rows) : live_rows(a->live, a->rows);
}

// Returns false after reporting a fault.
PCOPS_INLINE bool table_insert(const table_job* job, bool query, voxel v, int64_t row) {
  const bool allowed = !query && job->args.duplicates;
  const bool twin = voxel_set_insert(query ? &job->queries : &job->coords, v, row, allowed) != row;
  const bool valid = voxel_valid(v) && (query || grid_holds(&job->grid, v.at[1], v.at[2], v.at[3]));
  if (twin && allowed) keep_lowest(job->distinct, 0);
  if (valid && (allowed || !twin)) return true;
  pcops_report_row(job->fault, valid ? PCOPS_FAULT_DUPLICATE_VOXEL : PCOPS_FAULT_COORDINATE, row);
  return false;
}

// How many boxes hold the searched offsets, on each axis.
PCOPS_INLINE int table_boxes(const table_job* job, int axis) {
  const int size = job->args.window.size[axis];
  return ((axis == 0 && job->mirrored ? size / 2 + 1 : size) + BRICK_SIDE - 1) / BRICK_SIDE;
}

// A part of the window.
typedef struct {
  int32_t first[3], extent[3];
} table_box;

PCOPS_INLINE table_box table_box_at(const table_job* job, int x, int y, int z) {
  const int32_t* size = job->args.window.size;
  const int32_t ends[3] = {job->mirrored ? size[0] / 2 + 1 : size[0], size[1], size[2]};
  table_box box = {{x * BRICK_SIDE, y * BRICK_SIDE, z * BRICK_SIDE}, {0, 0, 0}};
  for (int i = 0; i < 3; i++) {
    box.extent[i] = ends[i] - box.first[i] < BRICK_SIDE ? ends[i] - box.first[i] : BRICK_SIDE;
  }
  return box;
}

// The offset that a bit of the box stands for, or -1 unless it is one to search.
PCOPS_INLINE int table_offset(const table_job* job, const table_box* box, int bit) {
  const int32_t* size = job->args.window.size;
  const int x = bit >> 4, y = bit >> 2 & 3, z = bit & 3;
  const int k = ((box->first[0] + x) * size[1] + box->first[1] + y) * size[2] + box->first[2] + z;
  const bool inside = x < box->extent[0] && y < box->extent[1] && z < box->extent[2];
  return inside && k < job->searched ? k : -1;
}

// The first voxel that `query` reads in the box. One far beyond the limits is brought nearer, where
// it is still out of reach but nothing wraps around.
PCOPS_INLINE voxel table_corner(const table_job* job, const table_box* box, voxel query) {
  const pcops_window* w = &job->args.window;
  const int64_t beyond = PCOPS_VOXEL_LIMIT + BRICK_SIDE * PCOPS_MAX_WINDOW_STEP;
  for (int i = 0; i < 3; i++) {
    const int64_t x =
        (int64_t)w->stride[i] * query.at[i + 1] + (w->dilation[i] * box->first[i] - w->padding[i]);
    query.at[i + 1] = (int32_t)pcops_clamp(x, -beyond, beyond);
  }
  return query;
}

PCOPS_INLINE voxel table_neighbor(const table_job* job, voxel corner, int bit) {
  const int32_t* dilation = job->args.window.dilation;
  corner.at[1] += dilation[0] * (bit >> 4);
  corner.at[2] += dilation[1] * (bit >> 2 & 3);
  corner.at[3] += dilation[2] * (bit & 3);
  return corner;
}

// Notes that query `q` reads `row` at offset k in the other half, over the -1 that it holds.
PCOPS_INLINE void table_mirror(const table_job* job, int k, int64_t q, int32_t row) {
  if (!job->mirrored || row < 0) return;
  int32_t* entry = job->args.table + (job->volume - 1 - k) * job->args.query_rows + row;
  if (job->args.duplicates && *job->distinct == 0) {
    keep_lowest((uint32_t*)entry, (uint32_t)q);
  } else {
    *entry = (int32_t)q;
  }
}

// After the search, if there are twins and a centre. Only a voxel's first row has been mirrored
// into, and a search at the centre has found that row too.
PCOPS_INLINE void table_finish_twin(const table_job* job, int64_t row) {
  const int64_t n = job->args.query_rows;
  const int32_t first = voxel_set_find(&job->coords, voxel_load(job->args.coords, row));
  if (first == row) return;
  int32_t* table = job->args.table;
  table[job->centre * n + row] = (int32_t)row;
  for (int k = job->searched + 1; k < job->volume; k++) table[k * n + row] = table[k * n + first];
}

#endif
