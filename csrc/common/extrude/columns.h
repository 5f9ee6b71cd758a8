// How many levels of a column are filled, on both devices.
#ifndef PCOPS_COMMON_EXTRUDE_COLUMNS_H
#define PCOPS_COMMON_EXTRUDE_COLUMNS_H

#include "common/base.h"
#include "pcops/extrude.h"

PCOPS_INLINE int64_t extrude_height(const void* heights, pcops_dtype dtype, int64_t pixel) {
  switch (dtype) {
    case PCOPS_I8:
      return (int64_t)((const int8_t*)heights)[pixel];
    case PCOPS_I16:
      return ((const int16_t*)heights)[pixel];
    case PCOPS_I32:
      return ((const int32_t*)heights)[pixel];
    case PCOPS_U8:
      return ((const uint8_t*)heights)[pixel];
    case PCOPS_U16:
      return ((const uint16_t*)heights)[pixel];
    case PCOPS_U32:
      return ((const uint32_t*)heights)[pixel];
    default: {
      const int64_t height = ((const int64_t*)heights)[pixel];
      return dtype == PCOPS_U64 && height < 0 ? INT64_MAX : height;
    }
  }
}

// How many levels of a pixel's column are filled.
PCOPS_INLINE int64_t extrude_levels(const pcops_extrude_args* a, int64_t pixel) {
  return pcops_clamp(extrude_height(a->heights, a->height_dtype, pixel), -1, a->depth - 1) + 1;
}

#endif
