// How both devices check the `ptr` of packed clouds, and what they put in place of a bad one.
#ifndef PCOPS_COMMON_CHECK_PTR_H
#define PCOPS_COMMON_CHECK_PTR_H

#include "common/clouds.h"

typedef struct {
  int64_t batch;
  int count;
  pcops_clouds* clouds[2];  // on the host
  int32_t* sound[2];        // (batch + 1): the copy to fill
} pcops_check_ptr_args;

enum { PTR_BROKEN = 1, PTR_CLOUD_TOO_LARGE = 2 };

// What is wrong with entry `b` of the caller's `ptr`, from 0 to `batch`.
PCOPS_INLINE int ptr_flaws(const pcops_clouds* clouds, int64_t batch, int64_t b) {
  const int64_t at = pcops_index_at(clouds->ptr, b);
  if (b == batch) return at == clouds->rows ? 0 : PTR_BROKEN;
  const int64_t next = pcops_index_at(clouds->ptr, b + 1);
  if (at < 0 || next < at || (b == 0 && at != 0)) return PTR_BROKEN;
  return next - at > clouds->size ? PTR_CLOUD_TOO_LARGE : 0;
}

PCOPS_INLINE void report_ptr(int flaws, pcops_fault_flag flag) {
  if (flaws) pcops_report(flag, flaws & PTR_BROKEN ? PCOPS_FAULT_PTR : PCOPS_FAULT_MAX_POINTS);
}

// Entry `b` of the copy. If any entry had a flaw, the clouds take `size` rows each in turn.
PCOPS_INLINE int32_t sound_ptr(const pcops_clouds* clouds, int64_t b, int flaws) {
  return (int32_t)(flaws ? pcops_min(b * clouds->size, clouds->rows)
                         : pcops_index_at(clouds->ptr, b));
}

#endif
