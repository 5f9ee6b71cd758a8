// The steps of pcops_voxel_count and pcops_link_voxels.
//
// Each row is expanded into `fanout` candidates, one for each voxel that it may reach. A hash set
// removes the duplicates: of equal candidates, the first to be inserted is their *leader*. Counting
// the leaders gives the number of output voxels, and sorting them gives their order.
#ifndef PCOPS_COMMON_VOXELS_LINK_H
#define PCOPS_COMMON_VOXELS_LINK_H

#include <string.h>

#include "common/voxels/set.h"

// On one axis a voxel reaches up to `count` others, `step` apart, by every `period`th offset.
typedef struct {
  int32_t count, step, period;
  int32_t shift;  // that divides by the stride, or -1
} link_axis;

static inline link_axis link_axis_of(const pcops_window* w, bool transposed, int i) {
  link_axis axis = {w->size[i], w->dilation[i], 1, -1};
  if (transposed) return axis;
  if ((w->stride[i] & (w->stride[i] - 1)) == 0) axis.shift = __builtin_ctz(w->stride[i]);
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
  pcops_voxel_source from;
  link_axis axes[3];
  voxel_grid grids[PCOPS_MAX_COUNTED_LEVELS];
  int64_t count;  // of one level's candidates; a row's m-th is number m * rows + row
  voxel_set set;  // of the first level. The others' slots and candidates follow its own
  // Only pcops_link_voxels has these, for each candidate.
  int32_t* offsets;  // by which its row reaches it, or -1
  int32_t* leaders;
  int32_t* ranks;  // a leader's place among the sorted voxels
  bool checked;
  pcops_fault_flag fault;
} link_job;

static inline link_job link_job_for(const pcops_context* ctx, const pcops_voxel_source* from,
                                    const int32_t* shapes, int64_t levels) {
  link_job job;
  memset(&job, 0, sizeof job);
  job.from = *from;
  for (int i = 0; i < 3; i++) job.axes[i] = link_axis_of(&from->window, from->transposed, i);
  for (int64_t i = 0; shapes && i < levels; i++) job.grids[i] = voxel_grid_of(shapes + 3 * i);
  job.count = from->rows * pcops_voxel_fanout(&from->window, from->transposed);
  job.set = voxel_set_for(NULL, job.count);
  job.fault = ctx->fault;
  return job;
}

// Allocates the sets, which the caller must empty, and the candidates. `*spare` gets `spare_words`
// more, aligned to 16 bytes.
static inline pcops_status link_job_allocate(pcops_context* ctx, link_job* job, int64_t levels,
                                             int64_t spare_words, int32_t** spare) {
  const int64_t slots = levels * voxel_set_slots(&job->set), words = levels * job->count * 4;
  PCOPS_TRY_ALLOCATE(ctx, job->set.slots, slots + words + spare_words);
  job->set.voxels = (int32_t*)job->set.slots + slots;
  if (spare) *spare = (int32_t*)job->set.slots + slots + words;
  return PCOPS_OK;
}

// The same for one level that is to be linked.
static inline pcops_status link_job_allocate_links(pcops_context* ctx, link_job* job,
                                                   int64_t spare_words, int32_t** spare) {
  PCOPS_TRY(link_job_allocate(ctx, job, 1, spare_words + 3 * job->count, spare));
  job->offsets = *spare + spare_words;
  job->leaders = job->offsets + job->count;
  job->ranks = job->leaders + job->count;
  return PCOPS_OK;
}

PCOPS_INLINE voxel_set link_set(const link_job* job, int level) {
  voxel_set set = job->set;
  set.slots += level * voxel_set_slots(&set);
  set.voxels += level * job->count * 4;
  return set;
}

// The coordinates that a voxel reaches on one axis: how many, the first, and by which offset.
typedef struct {
  int32_t count, offset;
  int64_t first;
} link_run;

PCOPS_INLINE link_run link_run_of(const link_job* job, int i, int32_t x) {
  const pcops_window* w = &job->from.window;
  const link_axis axis = job->axes[i];
  const int32_t stride = w->stride[i];
  link_run run = {axis.count, 0, (int64_t)stride * x - w->padding[i]};
  if (job->from.transposed) return run;
  int32_t scaled = x + w->padding[i];
  if (w->dilation[i] == 1) {
    const int32_t first =
        axis.shift >= 0 ? scaled >> axis.shift : scaled / stride - (scaled % stride < 0);
    run.first = first;
    run.offset = scaled - first * stride;
  } else {
    for (; run.offset < w->size[i] && scaled % stride != 0; run.offset++) scaled -= w->dilation[i];
    run.first = scaled / stride;
  }
  run.count -= run.offset + (axis.count - 1) * axis.period >= w->size[i];
  if (run.offset >= w->size[i]) run.count = 0;
  return run;
}

// Fills a row's candidates at one level, with no_voxel() where `from` reaches fewer than it might.
// Returns the last. `single` is a constant that promises a fanout of 1.
PCOPS_INLINE voxel link_expand(const link_job* job, bool single, int level, int64_t row,
                               voxel from) {
  const link_axis* axes = job->axes;
  const int32_t* size = job->from.window.size;
  const bool exists = voxel_valid(from);
  const link_run runs[3] = {link_run_of(job, 0, exists ? from.at[1] : 0),
                            link_run_of(job, 1, exists ? from.at[2] : 0),
                            link_run_of(job, 2, exists ? from.at[3] : 0)};
  voxel to = no_voxel();
  for (int mx = 0; mx < (single ? 1 : axes[0].count); mx++) {
    for (int my = 0; my < (single ? 1 : axes[1].count); my++) {
      for (int mz = 0; mz < (single ? 1 : axes[2].count); mz++, row += job->from.rows) {
        const int64_t x = runs[0].first + (int64_t)mx * axes[0].step;
        const int64_t y = runs[1].first + (int64_t)my * axes[1].step;
        const int64_t z = runs[2].first + (int64_t)mz * axes[2].step;
        const bool reached = exists & (mx < runs[0].count) & (my < runs[1].count) &
                             (mz < runs[2].count) & grid_holds(&job->grids[level], x, y, z);
        const bool valid = coordinate_valid(x) && coordinate_valid(y) && coordinate_valid(z);
        const voxel place = {{from.at[0], (int32_t)x, (int32_t)y, (int32_t)z}};
        to = reached && valid ? place : no_voxel();
        voxel_store((int32_t*)link_set(job, level).voxels, row, to);
        if (!job->offsets) continue;
        if (!valid && reached) pcops_report(job->fault, PCOPS_FAULT_COORDINATE);
        const int jx = runs[0].offset + mx * axes[0].period;
        const int jy = runs[1].offset + my * axes[1].period;
        const int jz = runs[2].offset + mz * axes[2].period;
        job->offsets[row] = reached && valid ? (jx * size[1] + jy) * size[2] + jz : -1;
      }
    }
  }
  return to;
}

PCOPS_INLINE void link_expand_levels(const link_job* job, int levels, int64_t row) {
  const bool live = row < live_rows(job->from.live, job->from.rows);
  voxel v = live ? voxel_load(job->from.coords, row) : no_voxel();
  if (job->checked && live && !voxel_valid(v)) {
    pcops_report_row(job->fault, PCOPS_FAULT_COORDINATE, row);
  }
  if (job->count > job->from.rows) {
    link_expand(job, false, 0, row, v);
  } else {
    for (int level = 0; level < levels; level++) v = link_expand(job, true, level, row, v);
  }
}

// Enters a candidate in its level's set, and tells whether it leads.
PCOPS_INLINE bool link_enter(const link_job* job, int level, int64_t candidate) {
  const voxel_set set = link_set(job, level);
  const voxel v = voxel_load(set.voxels, candidate);
  const int32_t leader = v.at[0] < 0 ? -1 : voxel_set_insert(&set, v, candidate, false);
  if (job->leaders) job->leaders[candidate] = leader;
  return leader == candidate;
}

// Whether the `found` voxels can be linked. Exactly one thread `reports` their number.
PCOPS_INLINE bool link_fits(const link_job* job, const pcops_link_voxels_args* a, int64_t found,
                            bool reports) {
  if (reports && a->live) *a->live = found;
  if (reports && !a->live && found != a->count) pcops_report(job->fault, PCOPS_FAULT_INDEX);
  return a->live ? found <= a->count : found == a->count;
}

// Enters a candidate in both tables, over the -1 that they hold, once the leaders have their ranks.
PCOPS_INLINE void link_candidate(const link_job* job, const pcops_link_voxels_args* a,
                                 int64_t candidate) {
  const int64_t k = job->offsets[candidate];
  if (k < 0) return;
  const int32_t rank = job->ranks[job->leaders[candidate]];
  const uint32_t row = (uint32_t)candidate % (uint32_t)a->from.rows;
  a->reverse[k * a->from.rows + row] = rank;
  if (keep_lowest((uint32_t*)a->table + k * a->count + rank, row) && a->checked && !a->duplicates) {
    pcops_report_row(job->fault, PCOPS_FAULT_DUPLICATE_VOXEL, row);
  }
}

#endif
