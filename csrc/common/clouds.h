// Where each cloud of a batch lies. Kernels ask here and never compute `b * size` themselves, so
// this is the only code that knows the layout.
//
// A row is a point's place in the whole batch. Arrays with an element for each point, such as a
// search's results, have the same rows.
#ifndef PCOPS_COMMON_CLOUDS_H
#define PCOPS_COMMON_CLOUDS_H

#include "common/base.h"
#include "pcops/clouds.h"

// The first row of cloud `b`. With the batch size for `b`, the number of all rows.
PCOPS_INLINE int64_t cloud_first_row(const pcops_clouds* clouds, int64_t b) {
  return b * clouds->size;
}

// How many rows cloud `b` takes up, its padding included.
PCOPS_INLINE int64_t cloud_rows(const pcops_clouds* clouds, int64_t b) {
  return cloud_first_row(clouds, b + 1) - cloud_first_row(clouds, b);
}

// How many of those rows hold points. A length out of range is reported, and clamped.
PCOPS_INLINE int64_t cloud_length(const pcops_clouds* clouds, int64_t b, pcops_fault_flag flag) {
  if (!clouds->lengths.data) return clouds->size;
  const int64_t length = pcops_index_at(clouds->lengths, b);
  if (length < 0 || length > clouds->size) pcops_report(flag, PCOPS_FAULT_LENGTH);
  return pcops_clamp(length, 0, clouds->size);
}

PCOPS_INLINE int64_t cloud_of_row(const pcops_clouds* clouds, int64_t row) {
  return row / clouds->size;
}

// The coordinates of cloud `b`, as a `const type*`.
#define CLOUD_POINTS(type, clouds, b, dim) \
  ((const type*)(clouds)->data + cloud_first_row(clouds, b) * (dim))

#endif
