// Extrusion of a label map into a volume.
#ifndef PCOPS_EXTRUDE_H
#define PCOPS_EXTRUDE_H

#include "pcops/core.h"

// Column p holds levels 0 to heights[p] inclusive, clipped to `depth`; none if it is negative.
//
//   pcops_extrude:           out (pixels, depth) = in (pixels) on those levels, 0 above
//   pcops_extrude_backward:  out (pixels) = the sum of in (pixels, depth) over those levels
typedef struct {
  int64_t pixels, depth;     // depth is below 2^31
  pcops_dtype dtype;         // of `in` and `out`: any type, but floating for the backward pass
  pcops_dtype height_dtype;  // any integer type
  const void* in;
  const void* heights;
  void* out;
} pcops_extrude_args;

PCOPS_API pcops_status pcops_extrude(pcops_context* ctx, const pcops_extrude_args* args);
PCOPS_API pcops_status pcops_extrude_backward(pcops_context* ctx, const pcops_extrude_args* args);

#endif
