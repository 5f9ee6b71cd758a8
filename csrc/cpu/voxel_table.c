// Searches miss the cache, so a run of them is filtered and prefetched before any is made.
// Variants: any
#include "common/voxel_table.h"

#include <stdatomic.h>

#include "cpu/parallel.h"
#include "cpu/simd.h"

enum { RUN = 256, CHUNK_ROWS = 1024 };

typedef struct {
  const table_job* job;
  const voxel_set* set;
  atomic_bool faulty;
} insertion;

static void insert_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  insertion* work = state;
  for (int64_t row = begin; row < end; row++) {
    if (row + VOXEL_LOOKAHEAD < end) {
      voxel_set_prefetch(work->set, voxel_load(work->set->voxels, row + VOXEL_LOOKAHEAD));
    }
    if (work->set == &work->job->coords) filter_add(work->job, row);
    if (!table_insert(work->job, work->set, row)) work->faulty = true;
  }
}

static void clear_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const table_job* job = state;
  const int64_t n = job->args.query_rows;
  for (int k = job->searched; k < job->volume; k++) {
    int32_t* rows = job->args.table + k * n;
    for (int64_t q = begin; q < end; q++) rows[q] = k == job->searched ? (int32_t)q : -1;
  }
}

static void search_run(const table_job* job, int k, int64_t begin, int count) {
  const pcops_window* w = &job->args.window;
  const int32_t* queries = job->args.queries + begin * 4;
  const voxel offset = table_offset(w, k);
  uint32_t words[RUN];
  int bits[RUN], likely[RUN], likely_count = 0;
  for (int i = 0; i < count; i++) {
    const voxel v = table_neighbor(w, voxel_load(queries, i), offset);
    words[i] = filter_word(job, v);
    bits[i] = filter_bit(v);
  }
  for (int i = 0; i < count; i++) {
    likely[likely_count] = i;
    likely_count += (int)(~job->filter[words[i]] >> bits[i] & 1);
  }
  for (int n = 0; n < likely_count; n++) {
    voxel_set_prefetch(&job->coords, table_neighbor(w, voxel_load(queries, likely[n]), offset));
  }
  memset(job->args.table + k * job->args.query_rows + begin, 0xff, count * sizeof(int32_t));
  for (int n = 0; n < likely_count; n++) {
    table_search(job, k, offset, begin + likely[n], voxel_load(queries, likely[n]));
  }
}

static void search_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const table_job job = *(const table_job*)state;
  for (; begin < end; begin += RUN) {
    const int count = (int)pcops_min(RUN, end - begin);
    for (int k = 0; k < job.searched; k++) search_run(&job, k, begin, count);
  }
}

pcops_status PCOPS_VARIANT(pcops_voxel_table)(pcops_context* ctx, const pcops_voxel_table_args* a) {
  table_job job = table_job_for(ctx, a);
  size_t bytes = 0;
  PCOPS_TRY(table_job_allocate(ctx, &job, &bytes));
  memset(job.coords.slots, 0xff, bytes);
  insertion work = {&job, &job.coords, false};
  pcops_parallel(ctx, a->rows, CHUNK_ROWS, insert_chunk, &work);
  work.set = &job.queries;
  if (job.queries.buckets > 0) pcops_parallel(ctx, a->query_rows, CHUNK_ROWS, insert_chunk, &work);
  if (work.faulty) {
    // Duplicates would race for the mirrored entries.
    job.mirrored = false;
    job.searched = job.volume;
  }
  if (job.mirrored) pcops_parallel(ctx, a->query_rows, (int64_t)8 * CHUNK_ROWS, clear_chunk, &job);
  pcops_parallel(ctx, a->query_rows, CHUNK_ROWS, search_chunk, &job);
  return PCOPS_OK;
}
