// What the CPU samplers have in common. For files that are built in the variants f32 and f64.
#ifndef PCOPS_CPU_SAMPLING_SAMPLING_H
#define PCOPS_CPU_SAMPLING_SAMPLING_H

#include "common/sampling/starts.h"
#include "cpu/neighbors/index.h"

// The distance of a point that cannot be taken. No true distance lowers it.
#define UNAVAILABLE ((real) - 1)

// One cloud, and its row of the result.
typedef struct {
  const real* points;
  int64_t dims, length;
  const bool* is_start;  // (length)
  int64_t* out;
  int64_t count, samples;  // how much of `out` is filled, and its size
} sampled_cloud;

// Fills the row with the cloud's valid starts and then -1. `is_start` has room for a cloud.
static inline sampled_cloud open_cloud(const sampling_args* a, int64_t b, pcops_fault_flag fault,
                                       bool* is_start) {
  const pcops_clouds clouds = sampling_clouds(a);
  sampled_cloud cloud = {.points = CLOUD_POINTS(real, &clouds, b, a->dims),
                         .dims = a->dims,
                         .length = cloud_length(&clouds, b, fault),
                         .is_start = is_start,
                         .out = a->out + b * a->samples,
                         .samples = a->samples};
  memset(is_start, 0, (size_t)cloud.length);
  for (int64_t m = 0; m < a->samples; m++) cloud.out[m] = -1;
  for (int64_t s = 0; s < sampling_start_count(a); s++) {
    const int64_t i = sampling_start(a, b, s, cloud.length, fault);
    if (i < 0 || !all_finite(cloud.points + i * a->dims, a->dims)) continue;
    if (is_start[i]) {
      pcops_report(fault, PCOPS_FAULT_START);
    } else {
      is_start[i] = true;
      cloud.out[cloud.count++] = i;
    }
  }
  return cloud;
}

pcops_status PCOPS_VARIANT(pcops_sample_streamed)(pcops_context* ctx, const sampling_args* a);

// For up to three dimensions. More than one thread to a cloud, up to MAX_PARTITIONS, sample in
// rounds.
pcops_status PCOPS_VARIANT(pcops_sample_in_tree)(pcops_context* ctx, const sampling_args* a,
                                                 int partitions);

#endif
