// What the CPU samplers have in common. For files that are built in the variants f32 and f64.
#ifndef PCOPS_CPU_SAMPLING_SAMPLING_H
#define PCOPS_CPU_SAMPLING_SAMPLING_H

#include "common/sampling/starts.h"
#include "cpu/base/parallel.h"
#include "cpu/neighbors/index.h"

// The distance of a point that cannot be taken. No true distance lowers it.
#define UNAVAILABLE ((real) - 1)

// One cloud, and its row of the result.
typedef struct {
  const real* points;
  int64_t dims, length;
  const bool* is_start;  // (length)
  int64_t* out;
  int64_t base;            // what `out` adds to a point's index within the cloud
  int64_t count, samples;  // how much of `out` is filled, and its size
} sampled_cloud;

// Fills the row with the cloud's valid starts and then -1. `is_start` has room for a cloud.
static inline sampled_cloud open_cloud(const sampling_args* a, int64_t b, pcops_fault_flag fault,
                                       bool* is_start) {
  const pcops_clouds clouds = sampling_clouds(a), outputs = sampling_outputs(a);
  sampled_cloud cloud = {.points = CLOUD_POINTS(real, &clouds, b, a->dims),
                         .dims = a->dims,
                         .length = cloud_length(&clouds, b, fault),
                         .is_start = is_start,
                         .out = a->out + cloud_first_row(&outputs, b),
                         .base = cloud_first_index(&clouds, b),
                         .samples = cloud_rows(&outputs, b)};
  memset(is_start, 0, (size_t)cloud.length);
  for (int64_t m = 0; m < cloud.samples; m++) cloud.out[m] = -1;
  for (int64_t s = 0; s < sampling_start_count(a); s++) {
    const int64_t i = sampling_start(a, b, s, cloud.length, fault);
    if (i < 0 || !all_finite(cloud.points + i * a->dims, a->dims)) continue;
    if (is_start[i]) {
      pcops_report(fault, PCOPS_FAULT_START);
    } else {
      is_start[i] = true;
      if (cloud.count < cloud.samples) cloud.out[cloud.count++] = cloud.base + i;
    }
  }
  return cloud;
}

PCOPS_INLINE const real* sample_row(const sampled_cloud* cloud, int64_t m) {
  return cloud->points + (cloud->out[m] - cloud->base) * cloud->dims;
}

// Scratch with a place for each point, in whole tiles. Each worker has room for the largest cloud,
// or each cloud has its own where that is less.
typedef struct {
  pcops_clouds clouds;
  uint32_t tile;
  bool by_worker;
  int64_t places;
} workspace;

static inline workspace plan_workspace(const sampling_args* a, int64_t workers, uint32_t tile) {
  const pcops_clouds clouds = sampling_clouds(a);
  const int64_t by_worker = workers * padded_tiles(&clouds, tile);
  const int64_t by_cloud = clouds_tiles(&clouds, a->batch, tile);
  const bool less = workers < a->batch && by_worker < by_cloud;
  return (workspace){clouds, tile, less, (less ? by_worker : by_cloud) * tile};
}

static inline int64_t first_place(const workspace* space, int64_t b, int worker) {
  return space->tile * (space->by_worker
                            ? worker * (int64_t)padded_tiles(&space->clouds, space->tile)
                            : cloud_first_tile(&space->clouds, b, space->tile));
}

// How many threads a cloud of `n` points deserves, out of `threads` for the whole batch.
enum { MAX_PARTITIONS = 16, POINTS_PER_THREAD = 16384 };  // fewer do not repay a part in each round
static inline int threads_for_cloud(const sampling_args* a, int64_t n, int threads) {
  const pcops_clouds clouds = sampling_clouds(a);
  const int64_t earned = n * threads / clouds_rows(&clouds, a->batch);
  return (int)pcops_min(pcops_min(earned, n / POINTS_PER_THREAD), MAX_PARTITIONS);
}

pcops_status PCOPS_VARIANT(pcops_sample_streamed)(pcops_context* ctx, const sampling_args* a);

// For up to three dimensions. With `share`, threads sample large clouds together, in rounds.
pcops_status PCOPS_VARIANT(pcops_sample_in_tree)(pcops_context* ctx, const sampling_args* a,
                                                 bool share);

#endif
