// Chooses between a scalar loop over each channel's row, and tables with a channel in each lane.
// The limits are crossovers on x86-64: `python -m benchmarks.kernels gather`.
#ifndef PCOPS_CPU_GATHER_CHOOSE_H
#define PCOPS_CPU_GATHER_CHOOSE_H

#include "common/gather/kernels.h"
#include "cpu/base/simd.h"
#include "pcops/gather.h"

enum {
  MAX_TABLE_POINTS = 1 << 18,  // bounds each thread's scratch
  // Transposing costs the same however few of the lanes hold a channel.
  LEAST_CHANNELS = 3,
  MOST_LANES_PER_READ = 3,
  // A gradient's task owns its rows, so few rows keep more threads busy one at a time.
  MOST_THREADS_PER_TABLE = 4,
};

static inline bool can_run(pcops_kernel kernel, const pcops_gather_args* a, int threads) {
  (void)threads;
  if (kernel == CPU_GATHER_ROWS || kernel == CPU_GATHER_BACKWARD_ROWS) return true;
  return a->points > 0 && a->points <= MAX_TABLE_POINTS && a->columns * a->neighbors > 0;
}

static inline pcops_kernel fastest_gather(const pcops_gather_args* a, int threads) {
  const bool pays = a->channels >= LEAST_CHANNELS &&
                    MOST_LANES_PER_READ * a->channels * a->neighbors >= LANES &&
                    a->columns * a->neighbors >= a->points;
  return pays && can_run(CPU_GATHER_LANES, a, threads) ? CPU_GATHER_LANES : CPU_GATHER_ROWS;
}

static inline pcops_kernel fastest_gradient(const pcops_gather_args* a, int threads) {
  const int64_t tables = a->batch * pcops_ceil_div(a->channels, LANES);
  return fastest_gather(a, threads) == CPU_GATHER_LANES &&
                 MOST_THREADS_PER_TABLE * tables >= threads
             ? CPU_GATHER_BACKWARD_LANES
             : CPU_GATHER_BACKWARD_ROWS;
}

#endif
