// Lists segments by a counting sort, and cuts the long ones into pieces that threads can share.
#include "cpu/rows/segments.h"

#include <string.h>

#include "cpu/base/parallel.h"

enum { PIECE = 4096, CHUNK_BYTES = 1 << 18 };

static void copy_offsets(const grouping* g, int32_t* starts, pcops_fault_flag fault) {
  int64_t previous = 0;
  for (int64_t i = 0; i <= g->segments; i++) {
    const int64_t offset = pcops_index_at(g->ptr, i);
    if (!offset_is_valid(g, i, previous, offset)) pcops_report(fault, PCOPS_FAULT_PTR);
    previous = pcops_clamp(offset, previous, g->entries);
    starts[i] = (int32_t)previous;
  }
}

pcops_status pcops_list_segments(pcops_context* ctx, const grouping* groups, segment_list* list) {
  const grouping g = *groups;
  int32_t *starts, *order, *targets;
  PCOPS_TRY_ALLOCATE(ctx, starts, g.segments + 2);
  *list = (segment_list){g.segments, g.entries, starts, NULL};
  if (g.ptr.data) {
    copy_offsets(&g, starts, ctx->fault);
    return PCOPS_OK;
  }
  PCOPS_TRY_ALLOCATE(ctx, targets, g.entries);
  memset(starts, 0, (size_t)(g.segments + 2) * sizeof *starts);
  bool sorted = true;
  for (int64_t e = 0, previous = 0; e < g.entries; e++) {
    const int64_t target = pcops_checked_index(pcops_index_at(g.index, e), g.segments, ctx->fault);
    targets[e] = (int32_t)target;
    if (target >= 0) starts[target + 2]++;
    sorted &= target >= previous;
    previous = target;
  }
  for (int64_t i = 2; i < g.segments + 2; i++) starts[i] += starts[i - 1];
  if (sorted) {
    list->starts = starts + 1;
    return PCOPS_OK;
  }
  PCOPS_TRY_ALLOCATE(ctx, order, g.entries);
  for (int64_t e = 0; e < g.entries; e++) {
    if (targets[e] >= 0) order[starts[targets[e] + 1]++] = (int32_t)e;
  }
  list->order = order;
  return PCOPS_OK;
}

// A segment longer than PIECE has a piece for each multiple of PIECE among its places, which runs
// to the next multiple. Those are reduced ahead; the places before the first are left to the end.
typedef struct {
  const segment_list* list;
  const reduction* how;
  const void* state;
  int64_t bytes;
  char *totals, *pieces;  // one total for each worker, and for each multiple of PIECE
} job;

static void reduce_pieces(void* state, int64_t first, int64_t last, int worker) {
  (void)worker;
  const job* work = state;
  const int32_t* starts = work->list->starts;
  for (int64_t piece = first; piece < last; piece++) {
    const int64_t begin = piece * PIECE;
    int64_t low = 0, high = work->list->count;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      *(starts[middle] <= begin ? &low : &high) = middle;
    }
    const int64_t end = starts[low + 1];
    if (begin < starts[low] || begin >= end || end - starts[low] <= PIECE) continue;
    work->how->take(work->state, low, begin, pcops_min(begin + PIECE, end),
                    work->pieces + piece * work->bytes);
  }
}

static void reduce_chunk(void* state, int64_t first, int64_t last, int worker) {
  const job work = *(const job*)state;
  const reduction how = *work.how;
  const int32_t* starts = work.list->starts;
  char* total = work.totals + worker * work.bytes;
  for (int64_t segment = first; segment < last; segment++) {
    const int64_t begin = starts ? starts[segment] : 0;
    const int64_t end = starts ? starts[segment + 1] : work.list->places;
    const int64_t ahead = starts && end - begin > PIECE ? pcops_round_up(begin, PIECE) : end;
    const int32_t terms = how.take(work.state, segment, begin, ahead, total);
    for (int64_t place = ahead; place < end; place += PIECE) {
      how.merge(work.state, total, work.pieces + place / PIECE * work.bytes);
    }
    how.store(work.state, segment, (int32_t)(terms + end - ahead), total);
  }
}

pcops_status pcops_reduce_segments(pcops_context* ctx, const segment_list* list,
                                   const reduction* how, const void* state) {
  if (list->count == 0) return PCOPS_OK;
  job work = {list, how, state, pcops_round_up(how->bytes, 64), NULL, NULL};
  const int64_t pieces =
      list->starts && list->places > PIECE ? pcops_ceil_div(list->places, PIECE) : 0;
  PCOPS_TRY_ALLOCATE(ctx, work.totals, (ctx->threads + pieces) * work.bytes);
  work.pieces = work.totals + ctx->threads * work.bytes;
  pcops_parallel(ctx, pieces, 1, reduce_pieces, &work);
  const int64_t terms = list->starts ? list->places / list->count : list->places;
  pcops_parallel(ctx, list->count, CHUNK_BYTES / work.bytes / (terms + 1), reduce_chunk, &work);
  return PCOPS_OK;
}
