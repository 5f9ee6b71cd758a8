// A batch of point clouds.
#ifndef PCOPS_CLOUDS_H
#define PCOPS_CLOUDS_H

#include "pcops/core.h"

// Clouds padded to one size or, if `ptr` is given, packed end to end.
//
// Where a shape is written (batch, size, ...), packed clouds have (rows, ...). An index into padded
// clouds counts from its own cloud's start, and one into packed clouds is a row of the whole batch.
//
// A `ptr` that does not rise from 0 to `rows`, or a packed cloud with more than `size` points, is a
// fault. The call then divides the rows among the clouds in some other way.
typedef struct {
  int64_t size;           // if packed, a bound on the largest cloud: `rows` always serves
  const void* data;       // (batch, size, dim)
  pcops_indices lengths;  // (batch), optional, and only for padded clouds
  pcops_indices ptr;      // (batch + 1): cloud b has the rows from ptr[b] up to ptr[b + 1]
  int64_t rows;           // below 2^31; read only if packed
} pcops_clouds;

#endif
