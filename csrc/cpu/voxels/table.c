// Searches miss the cache, so a run of them is filtered and prefetched before any is made.
//
// Variants: any
#include "common/voxels/table.h"

#include <stdatomic.h>

#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { RUN = 64, CHUNK_ROWS = 1024 };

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
    const voxel v = voxel_load(work->set->voxels, row);
    const bool query = work->set == &work->job->queries;
    if (!query) filter_add(&work->job->filter, v);
    if (!table_insert(work->job, query, v, row)) work->faulty = true;
  }
}

static void clear_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const table_job* job = state;
  const int64_t n = job->args.query_rows, live = table_live(job, true);
  for (int k = job->searched; k < job->volume; k++) {
    int32_t* rows = job->args.table + k * n;
    for (int64_t q = begin; q < end; q++)
      rows[q] = k == job->searched && q < live ? (int32_t)q : -1;
  }
}

static void search_run(const table_job* job, const table_box* box, uint64_t wanted, int64_t begin,
                       int count) {
  voxel corners[RUN];
  uint64_t likely[RUN];
  for (int i = 0; i < count; i++) {
    corners[i] = table_corner(job, box, voxel_load(job->args.queries, begin + i));
    const filter_place place = filter_place_of(&job->filter, corners[i]);
    for (int k = 0; k < 2; k++) __builtin_prefetch(filter_word(&job->filter, place, k, k, k));
  }
  for (int i = 0; i < count; i++) {
    likely[i] = filter_box(&job->filter, corners[i], box->extent) & wanted;
  }
  uint16_t tasks[RUN * BRICK_VOXELS];
  int total = 0;
  for (int i = 0; i < count; i++) {
    for (uint64_t left = likely[i]; left != 0; left &= left - 1) {
      const int bit = __builtin_ctzll(left);
      tasks[total++] = (uint16_t)(i * BRICK_VOXELS + bit);
      voxel_set_prefetch(&job->coords, table_neighbor(job, corners[i], bit));
    }
  }
  for (int at = 0; at < total; at++) {
    const int i = tasks[at] / BRICK_VOXELS, bit = tasks[at] % BRICK_VOXELS;
    voxel_set_prefetch_match(&job->coords, table_neighbor(job, corners[i], bit));
  }
  for (int at = 0; at < total; at++) {
    const int i = tasks[at] / BRICK_VOXELS, bit = tasks[at] % BRICK_VOXELS;
    const int k = table_offset(job, box, bit);
    const int32_t row = voxel_set_find(&job->coords, table_neighbor(job, corners[i], bit));
    job->args.table[k * job->args.query_rows + begin + i] = row;
    table_mirror(job, k, begin + i, row);
  }
}

static void search_box(const table_job* job, table_box box, int64_t begin, int64_t end) {
  uint64_t wanted = 0;
  for (int bit = 0; bit < BRICK_VOXELS; bit++) {
    const int k = table_offset(job, &box, bit);
    if (k < 0) continue;
    wanted |= UINT64_C(1) << bit;
    memset(job->args.table + k * job->args.query_rows + begin, 0xff,
           (end - begin) * sizeof(int32_t));
  }
  for (end = pcops_min(end, table_live(job, true)); begin < end; begin += RUN) {
    search_run(job, &box, wanted, begin, (int)pcops_min(RUN, end - begin));
  }
}

static void search_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const table_job job = *(const table_job*)state;
  for (int x = 0; x < table_boxes(&job, 0); x++) {
    for (int y = 0; y < table_boxes(&job, 1); y++) {
      for (int z = 0; z < table_boxes(&job, 2); z++) {
        search_box(&job, table_box_at(&job, x, y, z), begin, end);
      }
    }
  }
}

static void twins_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  for (int64_t row = begin; row < end; row++) table_finish_twin(state, row);
}

pcops_status PCOPS_VARIANT(pcops_voxel_table)(pcops_context* ctx, const pcops_voxel_table_args* a) {
  table_job job = table_job_for(ctx, a);
  size_t bytes = 0;
  PCOPS_TRY(table_job_allocate(ctx, &job, &bytes));
  memset(job.coords.slots, 0xff, bytes);
  pcops_prefer_huge_pages(a->table, job.volume * a->query_rows * (int64_t)sizeof(int32_t));
  insertion work = {&job, &job.coords, false};
  pcops_parallel(ctx, table_live(&job, false), CHUNK_ROWS, insert_chunk, &work);
  work.set = &job.queries;
  if (job.queries.buckets > 0)
    pcops_parallel(ctx, table_live(&job, true), CHUNK_ROWS, insert_chunk, &work);
  if (work.faulty) {
    // Duplicates would race for the mirrored entries.
    job.mirrored = false;
    job.searched = job.volume;
  }
  if (job.mirrored) pcops_parallel(ctx, a->query_rows, (int64_t)8 * CHUNK_ROWS, clear_chunk, &job);
  pcops_parallel(ctx, a->query_rows, CHUNK_ROWS, search_chunk, &job);
  if (job.centre >= 0 && *job.distinct == 0)
    pcops_parallel(ctx, a->rows, CHUNK_ROWS, twins_chunk, &job);
  return PCOPS_OK;
}
