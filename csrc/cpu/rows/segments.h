// Reduces every segment of a list of entries in parallel, however unequal their lengths.
#ifndef PCOPS_CPU_ROWS_SEGMENTS_H
#define PCOPS_CPU_ROWS_SEGMENTS_H

#include "common/rows/segments.h"

// Segment i has the places starts[i] to starts[i + 1] - 1, and place p holds the entry order[p].
// Without `order` a place is its own entry. Without `starts` each segment has the places 0 to
// `places` - 1, as the rows of a gathering table do.
typedef struct {
  int64_t count, places;
  const int32_t *starts, *order;
} segment_list;

PCOPS_INLINE int32_t entry_at(const segment_list* list, int64_t place) {
  return list->order ? list->order[place] : (int32_t)place;
}

// Sorts an index, or copies a ptr and makes it safe. Either is read once, so that a write to it
// from another thread cannot unbalance the list.
pcops_status pcops_list_segments(pcops_context* ctx, const grouping* groups, segment_list* list);

// A total is `bytes` of memory, aligned to 64, that stands for some terms of one segment.
typedef struct {
  int64_t bytes;
  // Sets `total` from the places [begin, end) of `segment`, and returns the number of terms.
  int32_t (*take)(const void* state, int64_t segment, int64_t begin, int64_t end, void* total);
  void (*merge)(const void* state, void* total, const void* later);
  void (*store)(const void* state, int64_t segment, int32_t terms, const void* total);
} reduction;

// The order of the additions does not depend on the number of threads.
pcops_status pcops_reduce_segments(pcops_context* ctx, const segment_list* list,
                                   const reduction* how, const void* state);

#endif
