#include "cpu/gather_indices.h"

#include "cpu/parallel.h"

enum { CHUNK_ENTRIES = 1 << 15 };

typedef struct {
  pcops_indices idx;
  int64_t points;
  pcops_fault_flag fault;
  int32_t* checked;
} check_job;

static void check_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const check_job job = *(const check_job*)state;
  for (int64_t i = begin; i < end; i++) {
    // Written so that -1, which is common, takes the same branch as a position.
    const int64_t index = pcops_index_at(job.idx, i);
    const bool good = (uint64_t)index + 1 <= (uint64_t)job.points;
    job.checked[i] = (int32_t)(good ? index : pcops_checked_index(index, job.points, job.fault));
  }
}

pcops_status pcops_checked_indices(pcops_context* ctx, const pcops_gather_args* a,
                                   const int32_t** checked) {
  const int64_t count = a->batch * a->columns * a->neighbors;
  check_job job = {a->idx, a->points, ctx->fault, NULL};
  PCOPS_SCRATCH(ctx, job.checked, count);
  pcops_parallel(ctx, count, CHUNK_ENTRIES, check_chunk, &job);
  *checked = job.checked;
  return PCOPS_OK;
}
