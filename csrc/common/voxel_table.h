// The steps of pcops_voxel_table.
//
// Most neighbours do not exist, so a filter answers first. Each brick of 4 x 4 x 4 voxels is hashed
// to a word, in which its voxels clear their bits. A window spans few bricks, and only a cleared
// bit leads to a search of the set.
#ifndef PCOPS_COMMON_VOXEL_TABLE_H
#define PCOPS_COMMON_VOXEL_TABLE_H

#include "common/voxel_set.h"

typedef struct {
  pcops_voxel_table_args args;
  voxel_set coords, queries;  // `queries` has no buckets unless it must be checked
  uint64_t* filter;
  uint32_t filter_words;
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
                   NULL,
                   (uint32_t)(a->rows / 2 + 1),
                   w->size[0] * w->size[1] * w->size[2],
                   own,
                   0,
                   ctx->fault};
  if (own || !a->check_queries) job.queries.buckets = 0;
  for (int i = 0; i < 3; i++) {
    job.mirrored = job.mirrored && w->size[i] % 2 == 1 && w->stride[i] == 1 &&
                   w->padding[i] == w->dilation[i] * (w->size[i] / 2);
  }
  job.searched = job.mirrored ? job.volume / 2 : job.volume;
  return job;
}

// Places both sets and the filter in one run, in which the caller must set every bit.
static inline pcops_status table_job_allocate(pcops_context* ctx, table_job* job, size_t* bytes) {
  const int64_t first = voxel_set_slots(&job->coords),
                both = first + voxel_set_slots(&job->queries);
  const int64_t all = both + 2 * (int64_t)job->filter_words;
  PCOPS_SCRATCH(ctx, job->coords.slots, all);
  job->queries.slots = job->coords.slots + first;
  job->filter = (uint64_t*)(job->coords.slots + both);
  *bytes = (size_t)all * sizeof(uint32_t);
  return PCOPS_OK;
}

PCOPS_INLINE uint32_t filter_word(const table_job* job, voxel v) {
  uint32_t h = (uint32_t)v.at[0] * 0x27d4eb2fU + ((uint32_t)v.at[1] >> 2) * 0x85ebca6bU +
               ((uint32_t)v.at[2] >> 2) * 0xc2b2ae35U + ((uint32_t)v.at[3] >> 2) * 0x165667b1U;
  h = (h ^ h >> 16) * 0x9e3779b1U;
  return (uint32_t)((uint64_t)h * job->filter_words >> 32);
}

PCOPS_INLINE int filter_bit(voxel v) {
  return (v.at[1] & 3) << 4 | (v.at[2] & 3) << 2 | (v.at[3] & 3);
}

PCOPS_INLINE void filter_add(const table_job* job, int64_t row) {
  const voxel v = voxel_load(job->args.coords, row);
  uint64_t* word = job->filter + filter_word(job, v);
#ifdef __CUDA_ARCH__
  atomicAnd((unsigned long long*)word, ~(1ULL << filter_bit(v)));
#else
  __atomic_fetch_and(word, ~(UINT64_C(1) << filter_bit(v)), __ATOMIC_RELAXED);
#endif
}

// Returns false after reporting a fault.
PCOPS_INLINE bool table_insert(const table_job* job, const voxel_set* set, int64_t row) {
  const voxel v = voxel_load(set->voxels, row);
  if (voxel_set_insert(set, v, row) == row && voxel_valid(v)) return true;
  pcops_report(job->fault, voxel_valid(v) ? PCOPS_FAULT_DUPLICATE_VOXEL : PCOPS_FAULT_COORDINATE);
  return false;
}

// What offset k adds to stride * query.
PCOPS_INLINE voxel table_offset(const pcops_window* w, int k) {
  const int j[3] = {k / w->size[2] / w->size[1], k / w->size[2] % w->size[1], k % w->size[2]};
  voxel offset = {{0, 0, 0, 0}};
  for (int i = 0; i < 3; i++) offset.at[i + 1] = w->dilation[i] * j[i] - w->padding[i];
  return offset;
}

// The voxel that `query` reads, wrapped around to 32 bits.
PCOPS_INLINE voxel table_neighbor(const pcops_window* w, voxel query, voxel offset) {
  for (int i = 1; i < 4; i++) {
    query.at[i] =
        (int32_t)((uint32_t)w->stride[i - 1] * (uint32_t)query.at[i] + (uint32_t)offset.at[i]);
  }
  return query;
}

// Enters what row `q` of the queries reads at offset k, over the -1 that the table holds.
PCOPS_INLINE void table_search(const table_job* job, int k, voxel offset, int64_t q, voxel query) {
  const pcops_window* w = &job->args.window;
  const voxel v = table_neighbor(w, query, offset);
  bool wrapped = false;
  for (int i = 1; i < 4; i++) {
    wrapped |= (int64_t)w->stride[i - 1] * query.at[i] + offset.at[i] != v.at[i];
  }
  const int32_t row = voxel_set_find(&job->coords, v);
  if (row < 0 || wrapped) return;
  const int64_t n = job->args.query_rows;
  job->args.table[k * n + q] = row;
  if (job->mirrored) job->args.table[(job->volume - 1 - k) * n + row] = (int32_t)q;
}

#endif
