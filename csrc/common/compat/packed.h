// One ball of pointops, and one window of the voxel query, on either device.
#ifndef PCOPS_COMMON_COMPAT_PACKED_H
#define PCOPS_COMMON_COMPAT_PACKED_H

#include "common/distance.h"
#include "pcops/compat/packed.h"

PCOPS_INLINE float dist2_of_rows(const float* points, int64_t i, const float* centres, int64_t j) {
  const float *p = points + 3 * i, *q = centres + 3 * j;
  return pcops_dist2_f32(p[0] - q[0], p[1] - q[1], p[2] - q[2]);
}

typedef struct __attribute__((aligned(8))) {
  float dist2;
  int32_t index;
} ball_member;

// The second half of a heap sort, on a list that is no heap.
PCOPS_INLINE void shuffle_members(ball_member* list, int64_t count) {
  for (int64_t size = count - 1; size > 0; size--) {
    const ball_member sinking = list[size];
    list[size] = list[0];
    int64_t at = 0;
    for (int64_t left = 1; left < size; left = 2 * at + 1) {
      const ball_member a = list[left], b = list[pcops_min(left + 1, size - 1)];
      const bool right = b.dist2 > a.dist2;
      if (sinking.dist2 > (right ? b.dist2 : a.dist2)) break;
      list[at] = right ? b : a;
      at = left + right;
    }
    list[at] = sinking;
  }
}

// `list` has room for a row of candidates.
PCOPS_INLINE void thin_ball(const pcops_pointops_thin_args* a, int64_t row, ball_member* list,
                            pcops_fault_flag fault) {
  const float low = (float)a->min_radius, high = (float)a->radius;
  int64_t count = 0;
  for (int64_t j = 0; j < a->width; j++) {
    const int64_t i = pcops_checked_index(a->candidates[row * a->width + j], a->n, fault);
    if (i < 0) break;
    const float d = dist2_of_rows(a->points, i, a->centres, row);
    const ball_member member = {d, (int32_t)i};
    if (d <= 1e-5 || (d >= low * low && d < high * high)) list[count++] = member;
  }
  if (a->spread) shuffle_members(list, count);
  const float stride = a->spread && count > a->k ? (float)count / (float)a->k : 1;
  for (int64_t j = 0; j < a->k; j++) {
    const ball_member none = {1e10F, -1};
    const int64_t at = pcops_min((int64_t)(stride * (float)j), count - 1);
    const ball_member taken = j < count ? list[at] : none;
    a->idx[row * a->k + j] = taken.index;
    a->dist2[row * a->k + j] = taken.dist2;
  }
}

// The part of a centre's window that lies in the table.
typedef struct {
  const int32_t* corner;
  uint32_t side[3], cells;
} voxel_window;

PCOPS_INLINE voxel_window window_of(const pcops_voxel_query_args* a, int64_t row,
                                    pcops_fault_flag fault) {
  const int32_t* cell = a->cells + 4 * row;
  int64_t corner = pcops_checked_index(cell[0], a->batch, fault);
  voxel_window window = {a->table, {0, 0, 0}, corner >= 0};
  for (int c = 0; c < 3; c++) {
    const int64_t low = pcops_clamp(cell[c + 1] - a->reach[c], 0, a->shape[c]);
    window.side[c] = (uint32_t)(pcops_clamp(cell[c + 1] + a->reach[c] + 1, 0, a->shape[c]) - low);
    window.cells *= window.side[c];
    corner = corner * a->shape[c] + low;
  }
  if (window.cells > 0) window.corner += corner;
  return window;
}

// `entry` of the table if it names a point in the ball of `row`, and otherwise -1.
PCOPS_INLINE int32_t voxel_in_ball(const pcops_voxel_query_args* a, int64_t row, int32_t entry,
                                   pcops_fault_flag fault) {
  if (entry < 0 || pcops_checked_index(entry, a->n, fault) < 0) return -1;
  const float radius = (float)a->radius;
  return dist2_of_rows(a->points, entry, a->centres, row) <= radius * radius ? entry : -1;
}

#endif
