// Checks and narrows a call's indices once, and orders them for prefetching.
#include "cpu/gather/indices.h"

#include <string.h>

#include "cpu/base/parallel.h"

enum { CHUNK_ENTRIES = 1 << 15, BUCKETS = 2048, SWEEPS = 8 };

typedef struct {
  pcops_indices idx;
  int64_t points;
  pcops_fault_flag fault;
  int32_t* checked;
} check_job;

static void check_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const check_job job = *(const check_job*)state;
  // Any index below -1, or from `points` on, sets the sign. These loops vectorise.
  int64_t signs = 0;
  if (job.idx.dtype == PCOPS_I64) {
    for (int64_t i = begin; i < end; i++) {
      const uint64_t index = ((const uint64_t*)job.idx.data)[i];
      signs |= (int64_t)((index + 1) | ((uint64_t)job.points - 1 - index));
      job.checked[i] = (int32_t)index;
    }
  } else {
    for (int64_t i = begin; i < end; i++) {
      const int32_t index = ((const int32_t*)job.idx.data)[i];
      signs |= -((index < -1) | (index >= (int32_t)job.points));
      job.checked[i] = index;
    }
  }
  for (int64_t i = begin; signs < 0 && i < end; i++) {
    job.checked[i] =
        (int32_t)pcops_checked_index(pcops_index_at(job.idx, i), job.points, job.fault);
  }
}

pcops_status pcops_checked_indices(pcops_context* ctx, const pcops_gather_args* a,
                                   const int32_t** checked) {
  const int64_t count = a->batch * a->columns * a->neighbors;
  check_job job = {a->idx, a->points, ctx->fault, NULL};
  PCOPS_TRY_ALLOCATE(ctx, job.checked, count + PCOPS_LOOKAHEAD);
  memset(job.checked + count, 0, PCOPS_LOOKAHEAD * sizeof(int32_t));
  pcops_parallel(ctx, count, CHUNK_ENTRIES, check_chunk, &job);
  *checked = job.checked;
  return PCOPS_OK;
}

typedef struct {
  int64_t entries;  // of one cloud
  int shift;        // from an index to its bucket
  const int32_t* checked;
  int32_t* order;
} order_job;

// A counting sort, which need not order the indices within a bucket.
static void order_clouds(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const order_job job = *(const order_job*)state;
  const int32_t sweep = (int32_t)(job.entries / SWEEPS);
  for (int64_t b = begin; b < end; b++) {
    const int32_t* idx = job.checked + b * job.entries;
    int32_t* order = job.order + b * job.entries;
    int32_t ranks[BUCKETS + 1] = {0};
    for (int64_t e = 0; e < job.entries; e++) ranks[(pcops_max(idx[e], 0) >> job.shift) + 1]++;
    for (int i = 1; i < BUCKETS; i++) ranks[i] += ranks[i - 1];
    for (int64_t e = 0; e < job.entries; e++) {
      const int32_t rank = ranks[pcops_max(idx[e], 0) >> job.shift]++;
      order[rank < sweep * SWEEPS ? rank % sweep * SWEEPS + rank / sweep : rank] = idx[e];
    }
  }
}

pcops_status pcops_fetch_order(pcops_context* ctx, const pcops_gather_args* a,
                               const int32_t* checked, const int32_t** order) {
  order_job job = {a->columns * a->neighbors, 0, checked, NULL};
  while (a->points >> job.shift >= BUCKETS) job.shift++;
  PCOPS_TRY_ALLOCATE(ctx, job.order, a->batch * job.entries);
  pcops_parallel(ctx, a->batch, CHUNK_ENTRIES / (job.entries + BUCKETS), order_clouds, &job);
  *order = job.order;
  return PCOPS_OK;
}
