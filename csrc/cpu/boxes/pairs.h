// Finds the few pairs of boxes whose bounding circles meet, and packs them into vectors.
#ifndef PCOPS_CPU_BOXES_PAIRS_H
#define PCOPS_CPU_BOXES_PAIRS_H

#include "common/boxes/overlap.h"

// The circles of a list of boxes, with room to read a vector past its end.
typedef struct {
  double *x, *y, *radius;
} circles;

static pcops_status allocate_circles(pcops_context* ctx, circles* list, int64_t count) {
  PCOPS_TRY_ALLOCATE(ctx, list->x, 3 * (count + LANES));
  memset(list->x, 0, 3 * (count + LANES) * sizeof *list->x);
  list->y = list->x + count + LANES;
  list->radius = list->y + count + LANES;
  return PCOPS_OK;
}

PCOPS_INLINE void set_circle(circles list, int64_t i, const double* box) {
  list.x[i] = box[BOX_X];
  list.y[i] = box[BOX_Y];
  list.radius[i] = box_radius(box);
}

// A bit for each of the next circles from `first`, up to 64 and before `end`, that meets `box`'s.
PCOPS_INLINE uint64_t meeting_circles(circles list, int64_t first, int64_t end, const double* box,
                                      double radius) {
  const int64_t count = pcops_min(end - first, 64);
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; i += LANES) {
    const vreal dx = vload(list.x + first + i) - box[BOX_X];
    const vreal dy = vload(list.y + first + i) - box[BOX_Y];
    const vreal reach = vload(list.radius + first + i) + radius;
    bits |= (uint64_t)vbits(vle(vmuladd(dx, dx, dy * dy), reach * reach)) << i;
  }
  return bits & ~(uint64_t)0 >> (64 - count);
}

// Pairs that wait until they fill a vector. Start from zeros: unused lanes are computed too.
typedef struct {
  wide a[BOX_FIELDS], b[BOX_FIELDS];
  int64_t row[LANES], column[LANES];
  int count;
} pair_lanes;

// Returns whether the lanes are now full.
PCOPS_INLINE bool add_pair(pair_lanes* lanes, const double* a, const double* b) {
  for (int field = 0; field < BOX_FIELDS; field++) {
    ((double*)&lanes->a[field])[lanes->count] = a[field];
    ((double*)&lanes->b[field])[lanes->count] = b[field];
  }
  return ++lanes->count == LANES;
}

#endif
