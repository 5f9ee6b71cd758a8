// The steps of pcops_voxel_reach and pcops_voxel_sort.
#ifndef PCOPS_COMMON_VOXEL_REACH_H
#define PCOPS_COMMON_VOXEL_REACH_H

#include "common/voxel_set.h"

// On one axis a voxel reaches up to `count` others, `step` apart, by every `period`th offset.
typedef struct {
  int32_t count, step, period;
} reach_axis;

static inline reach_axis reach_axis_of(const pcops_window* w, bool transposed, int i) {
  reach_axis axis = {w->size[i], w->dilation[i], 1};
  if (transposed) return axis;
  int32_t gcd = w->stride[i];
  for (int32_t other = w->dilation[i]; other != 0;) {
    const int32_t rest = gcd % other;
    gcd = other;
    other = rest;
  }
  axis.period = w->stride[i] / gcd;
  axis.step = -w->dilation[i] / gcd;
  axis.count = (int32_t)pcops_ceil_div(w->size[i], axis.period);
  return axis;
}

typedef struct {
  pcops_voxel_reach_args args;
  reach_axis axes[3];
  int64_t candidate_rows;
  voxel_set set;
  pcops_fault_flag fault;
} reach_job;

static inline pcops_status reach_job_start(pcops_context* ctx, const pcops_voxel_reach_args* a,
                                           reach_job* job) {
  job->args = *a;
  for (int i = 0; i < 3; i++) job->axes[i] = reach_axis_of(&a->window, a->transposed, i);
  job->candidate_rows = a->rows * pcops_voxel_fanout(&a->window, a->transposed);
  job->set = voxel_set_for(a->candidates, job->candidate_rows);
  job->fault = ctx->fault;
  PCOPS_SCRATCH(ctx, job->set.slots, voxel_set_slots(&job->set));
  return PCOPS_OK;
}

PCOPS_INLINE pcops_voxel_summary empty_summary(void) {
  const pcops_voxel_summary summary = {0,
                                       {INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX},
                                       {INT32_MIN, INT32_MIN, INT32_MIN, INT32_MIN}};
  return summary;
}

// How many coordinates the valid `x` reaches on axis i, and the first of them.
PCOPS_INLINE int reach_run(const reach_job* job, int i, int32_t x, int64_t* first) {
  const pcops_window* w = &job->args.window;
  const reach_axis axis = job->axes[i];
  if (job->args.transposed) {
    *first = (int64_t)w->stride[i] * x - w->padding[i];
    return axis.count;
  }
  for (int j = 0; j < axis.period && j < w->size[i]; j++) {
    const int32_t scaled = x + w->padding[i] - w->dilation[i] * j;
    if (scaled % w->stride[i] != 0) continue;
    *first = scaled / w->stride[i];
    return j + (axis.count - 1) * axis.period < w->size[i] ? axis.count : axis.count - 1;
  }
  return 0;
}

// Fills the candidates m * rows + row, with no_voxel() where the row reaches fewer than it might.
PCOPS_INLINE void reach_expand(const reach_job* job, int64_t row) {
  const voxel from = voxel_load(job->args.coords, row);
  const reach_axis* axes = job->axes;
  int64_t first[3] = {0, 0, 0};
  int counts[3];
  for (int i = 0; i < 3; i++) {
    counts[i] = voxel_valid(from) ? reach_run(job, i, from.at[i + 1], first + i) : 0;
  }
  for (int mx = 0; mx < axes[0].count; mx++) {
    for (int my = 0; my < axes[1].count; my++) {
      for (int mz = 0; mz < axes[2].count; mz++, row += job->args.rows) {
        const int64_t x = first[0] + (int64_t)mx * axes[0].step;
        const int64_t y = first[1] + (int64_t)my * axes[1].step;
        const int64_t z = first[2] + (int64_t)mz * axes[2].step;
        const bool reached = mx < counts[0] && my < counts[1] && mz < counts[2];
        const bool valid = coordinate_valid(x) && coordinate_valid(y) && coordinate_valid(z);
        if (reached && !valid) pcops_report(job->fault, PCOPS_FAULT_COORDINATE);
        const voxel to = {{from.at[0], (int32_t)x, (int32_t)y, (int32_t)z}};
        voxel_store(job->args.candidates, row, reached && valid ? to : no_voxel());
      }
    }
  }
}

// A sort key: each column's distance from `low` in `widths` bits, the last column lowest.
typedef struct {
  int32_t low[4];
  int widths[4];
  int bits;
} voxel_key;

// The keys to sort by in turn: one if the bounds fit in 64 bits, else (y, z) and then (batch, x).
static inline int voxel_keys_for(const pcops_voxel_summary* summary, voxel_key keys[2]) {
  int widths[4] = {0, 0, 0, 0}, bits = 0;
  for (int i = 0; i < 4; i++) {
    const uint64_t span = (uint32_t)summary->high[i] - (uint32_t)summary->low[i];
    while (span >> widths[i] != 0) widths[i]++;
    bits += widths[i];
  }
  const int count = bits <= 64 ? 1 : 2;
  for (int key = 0; key < count; key++) {
    keys[key].bits = 0;
    for (int i = 0; i < 4; i++) {
      keys[key].low[i] = summary->low[i];
      keys[key].widths[i] = count == 1 || (i < 2) == (key == 1) ? widths[i] : 0;
      keys[key].bits += keys[key].widths[i];
    }
  }
  return count;
}

PCOPS_INLINE uint64_t voxel_key_of(const voxel_key* key, voxel v) {
  uint64_t packed = 0;
  for (int i = 0; i < 4; i++) {
    const uint64_t mask = (UINT64_C(1) << key->widths[i]) - 1;
    packed = packed << key->widths[i] | (((uint32_t)v.at[i] - (uint32_t)key->low[i]) & mask);
  }
  return packed;
}

PCOPS_INLINE voxel sort_candidate(const pcops_voxel_sort_args* a, int32_t row,
                                  pcops_fault_flag fault) {
  const bool inside = pcops_checked_index(row, a->candidate_rows, fault) >= 0;
  return inside ? voxel_load(a->candidates, row) : no_voxel();
}

#endif
