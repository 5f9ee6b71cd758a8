// The cost volume of zero-mean normalised correlation.
#ifndef PCOPS_XCORRVOL_H
#define PCOPS_XCORRVOL_H

#include "pcops/core.h"

enum { PCOPS_XCORRVOL_MAX_BLOCK = 255, PCOPS_XCORRVOL_MAX_SIDE = 1 << 22 };

// volume[b, d, y, x] is the sum over channels of dot / (sqrt(s0 * s1) + 1e-8), where dot, s0 and s1
// are the centred sums of products of the window of `left` at (y, x) and that of `right` at
// (y, x - d). A window spans -(block / 2) to (block - 1) / 2, and its coordinates are clamped to
// the image after the shift. A pair with an exactly flat window gives 0 and has no gradient.
typedef struct {
  int64_t batch, channels;
  int64_t height, width, disps;  // each at most PCOPS_XCORRVOL_MAX_SIDE
  int64_t block;                 // from 1 to PCOPS_XCORRVOL_MAX_BLOCK
  pcops_dtype dtype;             // of every array: any floating type
  const void* images[2];         // left and right, (batch, channels, height, width)
  void* volume;    // (batch, disps, height, width); the backward pass reads its gradient here
  void* grads[2];  // backward only: of each image, or NULL if it is not wanted
} pcops_xcorrvol_args;

PCOPS_API pcops_status pcops_xcorrvol(pcops_context* ctx, const pcops_xcorrvol_args* args);
PCOPS_API pcops_status pcops_xcorrvol_backward(pcops_context* ctx, const pcops_xcorrvol_args* args);

#endif
