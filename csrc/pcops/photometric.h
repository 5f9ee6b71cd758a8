// Photometric losses over a window around each pixel.
#ifndef PCOPS_PHOTOMETRIC_H
#define PCOPS_PHOTOMETRIC_H

#include "pcops/core.h"

typedef enum {
  PCOPS_PHOTOMETRIC_MSE,
  PCOPS_PHOTOMETRIC_SAD,
  PCOPS_PHOTOMETRIC_CENSUS_MSE,
  PCOPS_PHOTOMETRIC_CENSUS_SAD,
} pcops_photometric_kind;

// loss[b, y, x] is the mean over the window at (y, x), summed over channels, of the squared or
// absolute difference of the two images' pixels or, for census, of 0.5 * (1 + t / sqrt(t² + eps)),
// t being a pixel minus the window's centre. A window spans -(block / 2) to (block - 1) / 2, and
// its coordinates are clamped to the image. The slope of an absolute value at 0 is 0.
typedef struct {
  int64_t batch, channels;
  int64_t height, width, block;  // each at most 2^30; block is at least 1
  pcops_photometric_kind kind;
  double eps;             // from 1e-20 to 1e20, which keeps the slopes within float32
  pcops_dtype dtype;      // of every array: any floating type
  const void* images[2];  // estimate and target, (batch, channels, height, width)
  void* loss;             // (batch, height, width); the backward pass reads its gradient here
  void* grads[2];         // backward only: of each image, or NULL if it is not wanted
} pcops_photometric_args;

PCOPS_API pcops_status pcops_photometric(pcops_context* ctx, const pcops_photometric_args* args);
PCOPS_API pcops_status pcops_photometric_backward(pcops_context* ctx,
                                                  const pcops_photometric_args* args);

#endif
