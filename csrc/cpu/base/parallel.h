// Loops on the caller's thread pool.
#ifndef PCOPS_CPU_BASE_PARALLEL_H
#define PCOPS_CPU_BASE_PARALLEL_H

#include "common/kernels.h"

// `worker` is below `ctx->threads`, and no two running bodies share one: index scratch with it.
typedef void (*pcops_body)(void* state, int64_t begin, int64_t end, int worker);

// The chunk size that pcops_parallel takes for `grain`. It is 1 while CPU_LOOP_THREADS is forced,
// so that small inputs reach every thread too.
int64_t pcops_chunk_size(int64_t grain);

// Whether the caller wants the call cut short. A body whose one chunk can take a second should poll
// this and return early, whatever that leaves unwritten.
static inline bool pcops_stopped(const pcops_context* ctx) {
  return ctx->stopped && ctx->stopped(ctx->owner);
}

// Leaves the operator if so. For the calling thread, outside any body.
static inline void pcops_leave_if_stopped(const pcops_context* ctx) {
  if (pcops_stopped(ctx)) ctx->leave(ctx->owner);
}

// Runs `body` over [0, count) in chunks that start at multiples of pcops_chunk_size(grain), which
// workers take as they come free. A chunk should hold some 20 µs of work. Bodies must not wait for
// one another: the pool may run them one after the other. It does not return from a call that is
// stopped.
void pcops_parallel(const pcops_context* ctx, int64_t count, int64_t grain, pcops_body body,
                    void* state);

#endif
