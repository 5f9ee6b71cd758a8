// Makes a layer's output voxels, and links them to its inputs.
//
// Variants: any
#include "common/voxels/link.h"

#include <stdatomic.h>

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "cpu/voxels/sort.h"

enum { CHUNK_ROWS = 1024, CLEARED_WORDS = 1 << 16 };

typedef struct {
  link_job job;
  int levels;
  atomic_int counts[PCOPS_MAX_COUNTED_LEVELS];
  // Only for pcops_link_voxels.
  const pcops_link_voxels_args* args;
  labelled_voxel* leaders;
} search;

static void clear_chunk(void* words, int64_t begin, int64_t end, int worker) {
  (void)worker;
  memset((int32_t*)words + begin, 0xff, (end - begin) * sizeof(int32_t));
}

static void expand_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const search* work = state;
  const link_job job = work->job;
  for (int64_t row = begin; row < end; row++) link_expand_levels(&job, work->levels, row);
}

// Only the candidates that lead one level can lead the next.
static void enter_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  search* work = state;
  const link_job job = work->job;
  int32_t leading[CHUNK_ROWS];
  int count = (int)(end - begin);
  for (int i = 0; i < count; i++) leading[i] = (int32_t)(begin + i);
  for (int level = 0; level < work->levels; level++) {
    const voxel_set set = link_set(&job, level);
    const int entered = count;
    count = 0;
    for (int i = 0; i < entered; i++) {
      if (i + VOXEL_LOOKAHEAD < entered) {
        voxel_set_prefetch(&set, voxel_load(set.voxels, leading[i + VOXEL_LOOKAHEAD]));
      }
      leading[count] = leading[i];
      count += link_enter(&job, level, leading[i]);
    }
    const int start = atomic_fetch_add(&work->counts[level], count);
    if (!work->args || start + count > work->args->count) continue;
    for (int i = 0; i < count; i++) {
      work->leaders[start + i] = (labelled_voxel){voxel_load(set.voxels, leading[i]), leading[i]};
    }
  }
}

static void find_leaders(const pcops_context* ctx, search* work) {
  const link_job* job = &work->job;
  pcops_parallel(ctx, work->levels * voxel_set_slots(&job->set), CLEARED_WORDS, clear_chunk,
                 job->set.slots);
  pcops_parallel(ctx, job->from.rows, CHUNK_ROWS, expand_chunk, work);
  pcops_parallel(ctx, job->count, CHUNK_ROWS, enter_chunk, work);
}

pcops_status PCOPS_VARIANT(pcops_voxel_count)(pcops_context* ctx, const pcops_voxel_count_args* a) {
  search work = {.job = link_job_for(ctx, &a->from, a->shapes, a->levels),
                 .levels = (int)a->levels};
  PCOPS_TRY(link_job_allocate(ctx, &work.job, a->levels, 0, NULL));
  find_leaders(ctx, &work);
  for (int level = 0; level < a->levels; level++) a->counts[level] = work.counts[level];
  return PCOPS_OK;
}

static void rank_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const search* work = state;
  for (int64_t rank = begin; rank < end; rank++) {
    voxel_store(work->args->voxels, rank, work->leaders[rank].key);
    work->job.ranks[work->leaders[rank].label] = (int32_t)rank;
  }
}

static void link_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const link_job job = ((const search*)state)->job;
  const pcops_link_voxels_args a = *((const search*)state)->args;
  for (int64_t candidate = begin; candidate < end; candidate++) {
    const int64_t ahead = pcops_min(candidate + VOXEL_LOOKAHEAD, end - 1), k = job.offsets[ahead];
    if (k >= 0) __builtin_prefetch(a.table + k * a.count + job.ranks[job.leaders[ahead]], 1);
    link_candidate(&job, &a, candidate);
  }
}

pcops_status PCOPS_VARIANT(pcops_link_voxels)(pcops_context* ctx, const pcops_link_voxels_args* a) {
  search work = {.job = link_job_for(ctx, &a->from, a->shape, 1), .levels = 1, .args = a};
  work.job.checked = a->checked;
  int32_t* spare = NULL;
  const int64_t item_words = sizeof(labelled_voxel) / sizeof(int32_t);
  PCOPS_TRY(link_job_allocate_links(ctx, &work.job, 2 * a->count * item_words, &spare));
  work.leaders = (labelled_voxel*)spare;
  const int64_t volume = pcops_voxel_fanout(&a->from.window, true);
  pcops_parallel(ctx, volume * a->count, CLEARED_WORDS, clear_chunk, a->table);
  pcops_parallel(ctx, volume * a->from.rows, CLEARED_WORDS, clear_chunk, a->reverse);
  find_leaders(ctx, &work);
  const bool fits = link_fits(&work.job, a, work.counts[0], true);
  const int64_t found = fits ? work.counts[0] : 0;
  if (found < a->count) {
    pcops_parallel(ctx, 4 * (a->count - found), CLEARED_WORDS, clear_chunk, a->voxels + 4 * found);
  }
  if (!fits) return PCOPS_OK;
  work.leaders = sort_voxels(work.leaders, work.leaders + found, found);
  pcops_parallel(ctx, found, (int64_t)8 * CHUNK_ROWS, rank_chunk, &work);
  pcops_parallel(ctx, work.job.count, (int64_t)2 * CHUNK_ROWS, link_chunk, &work);
  return PCOPS_OK;
}
