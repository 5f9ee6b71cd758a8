// A batch of point clouds.
#ifndef PCOPS_CLOUDS_H
#define PCOPS_CLOUDS_H

#include "pcops/core.h"

// Clouds padded to one size.
typedef struct {
  int64_t size;
  const void* data;       // (batch, size, dim)
  pcops_indices lengths;  // (batch), optional
} pcops_clouds;

#endif
