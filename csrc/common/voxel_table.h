// The steps of pcops_voxel_table.
#ifndef PCOPS_COMMON_VOXEL_TABLE_H
#define PCOPS_COMMON_VOXEL_TABLE_H

#include "common/voxel_set.h"

typedef struct {
  pcops_voxel_table_args args;
  voxel_set coords, queries;  // `queries` has no buckets unless it must be checked
  int volume;
  // If p reads q at offset k, q reads p at offset K - 1 - k: only the first half is searched.
  bool mirrored;
  int searched;  // offsets
  pcops_fault_flag fault;
} table_job;

static inline table_job table_job_for(const pcops_context* ctx, const pcops_voxel_table_args* a) {
  const pcops_window* w = &a->window;
  const bool own = a->queries == a->coords && a->query_rows == a->rows;
  table_job job = {*a,
                   voxel_set_for(a->coords, a->rows),
                   voxel_set_for(a->queries, a->query_rows),
                   w->size[0] * w->size[1] * w->size[2],
                   own && a->checks != PCOPS_UNCHECKED,
                   0,
                   ctx->fault};
  if (own || a->checks != PCOPS_CHECK_BOTH) job.queries.buckets = 0;
  for (int i = 0; i < 3; i++) {
    job.mirrored = job.mirrored && w->size[i] % 2 == 1 && w->stride[i] == 1 &&
                   w->padding[i] == w->dilation[i] * (w->size[i] / 2);
  }
  job.searched = job.mirrored ? job.volume / 2 : job.volume;
  return job;
}

// Gives both sets their slots, in one run that the caller must fill with EMPTY_SLOT.
static inline pcops_status table_job_allocate(pcops_context* ctx, table_job* job, size_t* bytes) {
  const int64_t first = voxel_set_slots(&job->coords), all = first + voxel_set_slots(&job->queries);
  PCOPS_SCRATCH(ctx, job->coords.slots, all);
  job->queries.slots = job->coords.slots + first;
  *bytes = (size_t)all * sizeof(uint32_t);
  return PCOPS_OK;
}

// Returns false after reporting a fault.
PCOPS_INLINE bool table_insert(const table_job* job, const voxel_set* set, int64_t row) {
  const voxel v = voxel_load(set->voxels, row);
  const bool first = voxel_set_insert(set, v, row);
  if (job->args.checks == PCOPS_UNCHECKED || (first && voxel_valid(v))) return true;
  pcops_report(job->fault, voxel_valid(v) ? PCOPS_FAULT_DUPLICATE_VOXEL : PCOPS_FAULT_COORDINATE);
  return false;
}

// Moves `v` to what it reads at offset (jx, jy, jz). False if that lies beyond int32.
PCOPS_INLINE bool table_neighbor(const pcops_window* w, voxel* v, int jx, int jy, int jz) {
  const int j[3] = {jx, jy, jz};
  bool fits = true;
  for (int i = 0; i < 3; i++) {
    const int64_t x =
        (int64_t)w->stride[i] * v->at[i + 1] + (w->dilation[i] * j[i] - w->padding[i]);
    v->at[i + 1] = (int32_t)x;
    fits &= x == (int32_t)x;
  }
  return fits;
}

PCOPS_INLINE void table_record(const table_job* job, int k, int64_t query, int32_t row) {
  const int64_t n = job->args.query_rows;
  job->args.table[k * n + query] = row;
  if (job->mirrored && row >= 0) job->args.table[(job->volume - 1 - k) * n + row] = (int32_t)query;
}

#endif
