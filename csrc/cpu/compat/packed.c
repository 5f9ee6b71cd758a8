// Thins balls, lists edges and queries voxels, a row at a time.
//
// Variants: any
#include "common/compat/packed.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK_ENTRIES = 1 << 14, CHUNK_WINDOWS = 32 };

typedef struct {
  const void* args;
  pcops_fault_flag fault;
  ball_member* lists;  // (workers, width)
} job;

static void thin_balls(void* state, int64_t begin, int64_t end, int worker) {
  const job work = *(const job*)state;
  const pcops_pointops_thin_args a = *(const pcops_pointops_thin_args*)work.args;
  for (int64_t row = begin; row < end; row++) {
    thin_ball(&a, row, work.lists + worker * a.width, work.fault);
  }
}

pcops_status PCOPS_VARIANT(pcops_pointops_thin)(pcops_context* ctx,
                                                const pcops_pointops_thin_args* a) {
  job work = {.args = a, .fault = ctx->fault};
  PCOPS_TRY_ALLOCATE(ctx, work.lists, ctx->threads * a->width);
  pcops_parallel(ctx, a->m, CHUNK_ENTRIES / 8 / (a->width + a->k), thin_balls, &work);
  return PCOPS_OK;
}

static void list_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_list_edges_args a = *(const pcops_list_edges_args*)state;
  for (int64_t row = begin; row < end; row++) {
    const uint64_t first = a.edges && row > 0 ? (uint64_t)a.ends[row - 1] : 0;
    int64_t count = 0;
    for (int64_t j = 0; j < a.k && count < a.most; j++) {
      const int64_t neighbor = a.table[row * a.k + j];
      if (neighbor < 0 || (neighbor == row && !a.loops)) continue;
      const uint64_t at = first + (uint64_t)count++;
      if (!a.edges || at >= (uint64_t)a.count) continue;
      a.edges[at] = a.neighbors_first ? neighbor : row;
      a.edges[(uint64_t)a.count + at] = a.neighbors_first ? row : neighbor;
    }
    if (!a.edges) a.ends[row] = count;
  }
}

pcops_status PCOPS_VARIANT(pcops_list_edges)(pcops_context* ctx, const pcops_list_edges_args* a) {
  pcops_parallel(ctx, a->m, CHUNK_ENTRIES / (a->k + 1), list_rows, (void*)a);
  return PCOPS_OK;
}

static void query_windows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job work = *(const job*)state;
  const pcops_voxel_query_args a = *(const pcops_voxel_query_args*)work.args;
  for (int64_t row = begin; row < end; row++) {
    const voxel_window window = window_of(&a, row, work.fault);
    int32_t* out = a.idx + row * a.k;
    int64_t count = 0;
    for (uint32_t line = 0; line * window.side[2] < window.cells && count < a.k; line++) {
      const int32_t* entries =
          window.corner + (line / window.side[1] * a.shape[1] + line % window.side[1]) * a.shape[2];
      for (uint32_t x = 0; x < window.side[2] && count < a.k; x++) {
        const int32_t found = voxel_in_ball(&a, row, entries[x], work.fault);
        if (found >= 0) out[count++] = found;
      }
    }
    if (count == 0) out[0] = -1;
    for (; count > 0 && count < a.k; count++) out[count] = out[0];
  }
}

pcops_status PCOPS_VARIANT(pcops_voxel_query)(pcops_context* ctx, const pcops_voxel_query_args* a) {
  job work = {.args = a, .fault = ctx->fault};
  pcops_parallel(ctx, a->m, CHUNK_WINDOWS, query_windows, &work);
  return PCOPS_OK;
}
