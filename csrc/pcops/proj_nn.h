// Nearest neighbours between two depth maps, searched around each point's projection.
#ifndef PCOPS_PROJ_NN_H
#define PCOPS_PROJ_NN_H

#include "pcops/core.h"

// Each point of xyz0 is projected by its image's camera and rounded to the nearest pixel, halves
// upwards. `out` is y * width + x of the nearest point of xyz1 among the pixels from -(patch / 2)
// to (patch - 1) / 2 around that one, the lowest on a tie. It is -1 if none lies in the image at a
// finite distance, or if the point is not in front of the camera.
//
// `legacy` follows torchext: pixel + 0.5 is truncated towards zero, points behind the camera match
// too, squared distances must be below 1e9, and indices run over the whole batch.
typedef struct {
  int64_t batch;
  int64_t height, width, patch;  // each at most 2^28; patch is at least 1
  bool camera_per_image, legacy;
  pcops_dtype dtype;    // PCOPS_F32 or PCOPS_F64
  const void* xyz0;     // (batch, height, width, 3)
  const void* xyz1;     // the same
  const void* cameras;  // (3, 3), or (batch, 3, 3)
  int64_t* out;         // (batch, height, width)
} pcops_proj_nn_args;

PCOPS_API pcops_status pcops_proj_nn(pcops_context* ctx, const pcops_proj_nn_args* args);

#endif
