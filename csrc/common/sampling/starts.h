// Where a cloud's points and samples lie and how its starts are read, on both devices.
#ifndef PCOPS_COMMON_SAMPLING_STARTS_H
#define PCOPS_COMMON_SAMPLING_STARTS_H

#include "common/clouds.h"
#include "common/distance.h"
#include "pcops/sampling.h"

// The kernels get a call whose packed clouds are open.
typedef pcops_furthest_point_sample_args sampling_args;

PCOPS_INLINE pcops_clouds sampling_clouds(const sampling_args* a) {
  const pcops_clouds clouds = {a->n, a->points, a->lengths, a->ptr, a->rows};
  return clouds;
}

// The result, divided among the clouds in the same way as the points.
PCOPS_INLINE pcops_clouds sampling_outputs(const sampling_args* a) {
  const pcops_clouds outputs = {a->samples, a->out, {NULL, PCOPS_I32}, a->sample_ptr, a->samples};
  return outputs;
}

PCOPS_INLINE int64_t sampling_start_count(const sampling_args* a) {
  return a->starts.data ? a->start_count : 1;
}

// Start `s` of cloud `b`, counted within the cloud, or -1 if it names no point.
PCOPS_INLINE int64_t sampling_start(const sampling_args* a, int64_t b, int64_t s, int64_t length,
                                    pcops_fault_flag fault) {
  const pcops_clouds clouds = sampling_clouds(a);
  const int64_t first = a->starts.data ? cloud_first_index(&clouds, b) : 0;
  const int64_t start =
      a->starts.data ? pcops_index_at(a->starts, b * a->start_count + s) : a->start;
  if (start >= first && start - first < length) return start - first;
  if (start != -1 && length > 0) pcops_report(fault, PCOPS_FAULT_START);
  return -1;
}

#endif
