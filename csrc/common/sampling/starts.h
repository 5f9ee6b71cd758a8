// How a cloud's starts are read, on both devices.
#ifndef PCOPS_COMMON_SAMPLING_STARTS_H
#define PCOPS_COMMON_SAMPLING_STARTS_H

#include "common/clouds.h"
#include "common/distance.h"
#include "pcops/sampling.h"

typedef pcops_furthest_point_sample_args sampling_args;

PCOPS_INLINE pcops_clouds sampling_clouds(const sampling_args* a) {
  const pcops_clouds clouds = {a->n, a->points, a->lengths, {NULL, PCOPS_I64}, 0};
  return clouds;
}

PCOPS_INLINE int64_t sampling_start_count(const sampling_args* a) {
  return a->starts.data ? a->start_count : 1;
}

// Start `s` of cloud `b`, or -1 if it names no point.
PCOPS_INLINE int64_t sampling_start(const sampling_args* a, int64_t b, int64_t s, int64_t length,
                                    pcops_fault_flag fault) {
  const int64_t start =
      a->starts.data ? pcops_index_at(a->starts, b * a->start_count + s) : a->start;
  if ((uint64_t)start < (uint64_t)length) return start;
  if (start != -1 && length > 0) pcops_report(fault, PCOPS_FAULT_START);
  return -1;
}

#endif
