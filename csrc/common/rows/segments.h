// How entries are grouped into segments, and what makes a `ptr` valid, on both devices.
#ifndef PCOPS_COMMON_ROWS_SEGMENTS_H
#define PCOPS_COMMON_ROWS_SEGMENTS_H

#include "common/base.h"

// Segments are given by `ptr` (segments + 1) if there is one, and else by `index` (entries).
typedef struct {
  int64_t entries, segments;
  pcops_indices index, ptr;
  bool partial;  // `ptr` need not cover every entry
} grouping;

// Whether `offset` may stand at place `i` of `ptr`, after `previous`, which is 0 for the first.
PCOPS_INLINE bool offset_is_valid(const grouping* g, int64_t i, int64_t previous, int64_t offset) {
  if (offset < previous || offset > g->entries) return false;
  return g->partial || ((i > 0 || offset == 0) && (i < g->segments || offset == g->entries));
}

#endif
