// One row of pcops_voxel_volume.
#ifndef PCOPS_COMMON_VOXELS_VOLUME_H
#define PCOPS_COMMON_VOXELS_VOLUME_H

#include "common/voxels/set.h"
#include "pcops/voxel_volume.h"

// A `source` of -1 reads 0.
PCOPS_INLINE void copy_element(int bytes, void* to, int64_t at, const void* from, int64_t source) {
  if (bytes == 1) ((uint8_t*)to)[at] = source < 0 ? 0 : ((const uint8_t*)from)[source];
  if (bytes == 2) ((uint16_t*)to)[at] = source < 0 ? 0 : ((const uint16_t*)from)[source];
  if (bytes == 4) ((uint32_t*)to)[at] = source < 0 ? 0 : ((const uint32_t*)from)[source];
  if (bytes == 8) ((uint64_t*)to)[at] = source < 0 ? 0 : ((const uint64_t*)from)[source];
}

// Channels `first` to `end` of one row.
PCOPS_INLINE void copy_voxel(const pcops_voxel_volume_args* a, int64_t row, int64_t first,
                             int64_t end, pcops_fault_flag fault) {
  const voxel v = voxel_load(a->coords, row);
  bool inside = (uint64_t)(int64_t)v.at[0] < (uint64_t)a->box[0];
  if (!inside && !a->gather) pcops_report_row(fault, PCOPS_FAULT_COORDINATE, row);
  int64_t cell = inside ? v.at[0] * a->channels : 0;
  for (int i = 1; i < 4; i++) {
    const int64_t x = (int64_t)v.at[i] - a->origin[i - 1];
    inside = inside && (uint64_t)x < (uint64_t)a->box[i];
    if (inside) cell = cell * a->box[i] + x;
  }
  const int64_t cells = inside ? a->box[1] * a->box[2] * a->box[3] : 0;
  const int bytes = pcops_dtype_size(a->dtype);
  for (int64_t c = first; c < end; c++) {
    const int64_t in_row = row * a->channels + c, in_volume = inside ? cell + c * cells : -1;
    if (a->gather) {
      copy_element(bytes, a->feats, in_row, a->volume, in_volume);
    } else if (inside) {
      copy_element(bytes, a->volume, in_volume, a->feats, in_row);
    }
  }
}

#endif
