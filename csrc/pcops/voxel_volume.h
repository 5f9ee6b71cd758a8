// Between the rows of a sparse tensor and a dense volume.
#ifndef PCOPS_VOXEL_VOLUME_H
#define PCOPS_VOXEL_VOLUME_H

#include "pcops/core.h"

// Copies each row of `feats` to its voxel's cell of `volume`, and leaves the other cells as they
// are. With `gather` it copies the other way, and a row outside the box is 0. A batch index outside
// the box is a fault. The voxels should be distinct.
typedef struct {
  int64_t rows, channels;
  int64_t box[4];         // (B, X, Y, Z)
  int32_t origin[3];      // the voxel of the first cell
  pcops_dtype dtype;      // any
  const int32_t* coords;  // (rows, 4)
  void* feats;            // (rows, channels)
  void* volume;           // (B, channels, X, Y, Z)
  bool gather;
} pcops_voxel_volume_args;

PCOPS_API pcops_status pcops_voxel_volume(pcops_context* ctx, const pcops_voxel_volume_args* args);

#endif
