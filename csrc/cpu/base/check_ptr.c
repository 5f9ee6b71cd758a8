// Checks and copies the `ptr` of packed clouds, and finds the size of the largest.
//
// Variants: any
#include "common/check_ptr.h"

#include "cpu/base/simd.h"

pcops_status PCOPS_VARIANT(pcops_check_ptr)(pcops_context* ctx, const pcops_check_ptr_args* args) {
  for (int i = 0; i < args->count; i++) {
    pcops_clouds* clouds = args->clouds[i];
    int32_t* sound = args->sound[i];
    int flaws = 0;
    for (int64_t b = 0; b <= args->batch; b++) flaws |= ptr_flaws(clouds, args->batch, b);
    report_ptr(flaws, ctx->fault);
    for (int64_t b = 0; b <= args->batch; b++) sound[b] = sound_ptr(clouds, b, flaws);
    clouds->size = 0;
    for (int64_t b = 0; b < args->batch; b++) {
      clouds->size = pcops_max(clouds->size, sound[b + 1] - sound[b]);
    }
  }
  return PCOPS_OK;
}
