// Deals a loop's chunks to the workers through an atomic counter.
#include "cpu/base/parallel.h"

#include <stdatomic.h>

typedef struct {
  const pcops_context* ctx;
  pcops_body body;
  void* state;
  int64_t count, grain;
  atomic_int_fast64_t next;
} loop;

static void take_chunks(int64_t first_worker, int64_t end_worker, void* state) {
  (void)end_worker;  // one worker drains the queue as well as several would in turn
  loop* work = state;
  for (;;) {
    const int64_t begin = atomic_fetch_add_explicit(&work->next, work->grain, memory_order_relaxed);
    if (begin >= work->count || pcops_stopped(work->ctx)) return;
    work->body(work->state, begin, pcops_min(begin + work->grain, work->count), (int)first_worker);
  }
}

int64_t pcops_chunk_size(int64_t grain) {
  const bool finest = pcops_forced_kernel(CPU_LOOP_THREADS, PCOPS_NO_KERNEL) == CPU_LOOP_THREADS;
  return finest ? 1 : pcops_max(grain, 1);
}

void pcops_parallel(const pcops_context* ctx, int64_t count, int64_t grain, pcops_body body,
                    void* state) {
  loop work = {
      .ctx = ctx, .body = body, .state = state, .count = count, .grain = pcops_chunk_size(grain)};
  const int64_t workers = pcops_min(ctx->threads, pcops_ceil_div(count, work.grain));
  if (workers > 1) {
    pcops_note_kernel(CPU_LOOP_THREADS);
    ctx->parallel_for(workers, take_chunks, &work);
  } else {
    take_chunks(0, 1, &work);
  }
  pcops_leave_if_stopped(ctx);
}
