// Variants: any
#include "common/voxel_reach.h"

#include <stdatomic.h>

#include "cpu/parallel.h"
#include "cpu/simd.h"

enum { CHUNK_ROWS = 1024, DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

typedef struct {
  reach_job job;
  atomic_int count;
} search;

static void expand_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const reach_job job = ((const search*)state)->job;
  for (int64_t row = begin; row < end; row++) reach_expand(&job, row);
}

static void keep_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  search* work = state;
  const voxel_set set = work->job.set;
  int32_t kept[CHUNK_ROWS];
  int count = 0;
  for (int64_t row = begin; row < end; row++) {
    if (row + VOXEL_LOOKAHEAD < end) voxel_set_prefetch(&set, row + VOXEL_LOOKAHEAD);
    const voxel v = voxel_load(set.voxels, row);
    if (v.at[0] >= 0 && voxel_set_insert(&set, v, row)) kept[count++] = (int32_t)row;
  }
  memcpy(work->job.args.found + atomic_fetch_add(&work->count, count), kept, count * sizeof *kept);
}

pcops_status PCOPS_VARIANT(pcops_voxel_reach)(pcops_context* ctx, const pcops_voxel_reach_args* a) {
  search work = {.count = 0};
  PCOPS_TRY(reach_job_start(ctx, a, &work.job));
  memset(work.job.set.slots, 0xff, voxel_set_slots(&work.job.set) * sizeof(uint32_t));
  pcops_parallel(ctx, a->rows, CHUNK_ROWS, expand_chunk, &work);
  pcops_parallel(ctx, work.job.candidate_rows, CHUNK_ROWS, keep_chunk, &work);
  pcops_voxel_summary summary = empty_summary();
  summary.count = work.count;
  for (int32_t n = 0; n < summary.count; n++) {
    const voxel v = voxel_load(a->candidates, a->found[n]);
    for (int i = 0; i < 4; i++) {
      summary.low[i] = (int32_t)pcops_min(summary.low[i], v.at[i]);
      summary.high[i] = (int32_t)pcops_max(summary.high[i], v.at[i]);
    }
  }
  *a->summary = summary;
  return PCOPS_OK;
}

typedef struct {
  uint64_t key;
  int32_t row;
} keyed_row;

// One stable pass of a radix sort.
static void sort_digit(const keyed_row* from, keyed_row* to, int64_t count, int shift) {
  int32_t next[DIGITS + 1] = {0};
  for (int64_t n = 0; n < count; n++) next[(from[n].key >> shift) % DIGITS + 1]++;
  for (int digit = 1; digit < DIGITS; digit++) next[digit] += next[digit - 1];
  for (int64_t n = 0; n < count; n++) to[next[(from[n].key >> shift) % DIGITS]++] = from[n];
}

pcops_status PCOPS_VARIANT(pcops_voxel_sort)(pcops_context* ctx, const pcops_voxel_sort_args* a) {
  const int64_t count = a->summary.count;
  keyed_row* items = NULL;
  PCOPS_SCRATCH(ctx, items, 2 * count);
  keyed_row* spare = items + count;
  for (int64_t n = 0; n < count; n++) items[n].row = a->found[n];
  voxel_key keys[2];
  const int key_count = voxel_keys_for(&a->summary, keys);
  for (const voxel_key* key = keys; key < keys + key_count; key++) {
    for (int64_t n = 0; n < count; n++) {
      items[n].key = voxel_key_of(key, sort_candidate(a, items[n].row, ctx->fault));
    }
    for (int shift = 0; shift < key->bits; shift += DIGIT_BITS) {
      keyed_row* sorted = spare;
      sort_digit(items, sorted, count, shift);
      spare = items;
      items = sorted;
    }
  }
  for (int64_t n = 0; n < count; n++) {
    voxel_store(a->sorted, n, sort_candidate(a, items[n].row, ctx->fault));
  }
  return PCOPS_OK;
}
