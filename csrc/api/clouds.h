// What the entry points that take a batch of clouds share.
#ifndef PCOPS_API_CLOUDS_H
#define PCOPS_API_CLOUDS_H

#include "common/clouds.h"

// Whether the rows of padded clouds fit an int32. pcops_open_clouds checks packed ones.
static inline bool countable(int64_t batch, const pcops_clouds* clouds) {
  return clouds_are_packed(clouds) ||
         (clouds->size >= 0 && clouds->size <= INT32_MAX / pcops_max(batch, 1));
}

#endif
