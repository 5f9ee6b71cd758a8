// Where each cloud of a batch lies. Kernels ask here and never compute `b * size` themselves, so
// this is the only code that knows the layout.
//
// A row is a point's place in the whole batch. Arrays with an element for each point, such as a
// search's results, have the same rows.
//
// Packed clouds must first pass through pcops_open_clouds. Whatever the caller's `ptr` held, they
// are then disjoint, cover all rows, and have at most `size` rows each. The functions that take a
// cloud, a row or a tile read `ptr`, so a CUDA launcher may call only those that take `batch`
// alone.
#ifndef PCOPS_COMMON_CLOUDS_H
#define PCOPS_COMMON_CLOUDS_H

#include "common/base.h"
#include "pcops/clouds.h"

#ifdef __cplusplus
extern "C" {
#endif
// Checks one or two batches (`second` may be NULL), and replaces each `ptr` with a sound int32 copy
// in scratch. On the CPU it also lowers `size` to the largest cloud; on CUDA it costs one launch.
// Padded clouds are left as they are, at no cost.
pcops_status pcops_open_clouds(pcops_context* ctx, int64_t batch, pcops_clouds* first,
                               pcops_clouds* second);
#ifdef __cplusplus
}
#endif

PCOPS_INLINE bool clouds_are_packed(const pcops_clouds* clouds) { return clouds->ptr.data != NULL; }

// The number of all rows.
PCOPS_INLINE int64_t clouds_rows(const pcops_clouds* clouds, int64_t batch) {
  return clouds_are_packed(clouds) ? clouds->rows : batch * clouds->size;
}

// The first row of cloud `b`, which may be the batch size.
PCOPS_INLINE int64_t cloud_first_row(const pcops_clouds* clouds, int64_t b) {
  return clouds_are_packed(clouds) ? ((const int32_t*)clouds->ptr.data)[b] : b * clouds->size;
}

// How many rows cloud `b` takes up, its padding included.
PCOPS_INLINE int64_t cloud_rows(const pcops_clouds* clouds, int64_t b) {
  const int32_t* ptr = (const int32_t*)clouds->ptr.data;
  return ptr ? ptr[b + 1] - ptr[b] : clouds->size;
}

// How many of those rows hold points. A length out of range is reported, and clamped.
PCOPS_INLINE int64_t cloud_length(const pcops_clouds* clouds, int64_t b, pcops_fault_flag flag) {
  if (!clouds->lengths.data) return cloud_rows(clouds, b);
  const int64_t length = pcops_index_at(clouds->lengths, b);
  if (length < 0 || length > clouds->size) pcops_report(flag, PCOPS_FAULT_LENGTH);
  return pcops_clamp(length, 0, clouds->size);
}

// The index by which the caller knows the first point of cloud `b`.
PCOPS_INLINE int64_t cloud_first_index(const pcops_clouds* clouds, int64_t b) {
  return clouds_are_packed(clouds) ? cloud_first_row(clouds, b) : 0;
}

// The coordinates of cloud `b`, as a `const type*`.
#define CLOUD_POINTS(type, clouds, b, dim) \
  ((const type*)(clouds)->data + cloud_first_row(clouds, b) * (dim))

// Tiles cut each cloud into runs of `tile` rows, and are numbered through the batch. A cloud has at
// least one, and if packed perhaps one more than it needs: its first is ptr[b] / tile + b, which
// takes no prefix sum and lets the host count them all. There must be fewer than 2^32.
PCOPS_INLINE uint32_t padded_tiles(const pcops_clouds* clouds, uint32_t tile) {
  return clouds->size > 0 ? (uint32_t)(clouds->size - 1) / tile + 1 : 1;
}

PCOPS_INLINE int64_t clouds_tiles(const pcops_clouds* clouds, int64_t batch, uint32_t tile) {
  return clouds_are_packed(clouds) ? clouds->rows / tile + batch
                                   : batch * padded_tiles(clouds, tile);
}

PCOPS_INLINE int64_t cloud_first_tile(const pcops_clouds* clouds, int64_t b, uint32_t tile) {
  return clouds_are_packed(clouds) ? (uint32_t)cloud_first_row(clouds, b) / tile + b
                                   : b * padded_tiles(clouds, tile);
}

// The last packed cloud b for which ptr[b] / tile + b * spare is at most `number`.
PCOPS_INLINE int64_t search_packed(const pcops_clouds* clouds, int64_t batch, uint32_t number,
                                   uint32_t tile, uint32_t spare) {
  uint32_t low = 0;
  for (uint32_t count = (uint32_t)batch; count > 1; count -= count / 2) {
    const uint32_t probe = low + count / 2;
    if ((uint32_t)cloud_first_row(clouds, probe) / tile + probe * spare <= number) low = probe;
  }
  return low;
}

// The cloud that has tile `number`, and the one that has `row`. Both must exist.
PCOPS_INLINE int64_t cloud_of_tile(const pcops_clouds* clouds, int64_t batch, int64_t number,
                                   uint32_t tile) {
  return clouds_are_packed(clouds) ? search_packed(clouds, batch, (uint32_t)number, tile, 1)
                                   : (uint32_t)number / padded_tiles(clouds, tile);
}

PCOPS_INLINE int64_t cloud_of_row(const pcops_clouds* clouds, int64_t batch, int64_t row) {
  return clouds_are_packed(clouds) ? search_packed(clouds, batch, (uint32_t)row, 1, 0)
                                   : (uint32_t)row / (uint32_t)clouds->size;
}

#endif
