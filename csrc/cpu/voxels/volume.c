// Copies rows to a dense volume, and back.
//
// Variants: any
#include "common/voxels/volume.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK_ELEMENTS = 1 << 14, STRIP = 8 };

typedef struct {
  pcops_voxel_volume_args args;
  pcops_fault_flag fault;
} volume_job;

// A few channels at a time, since each is a stream of its own in the volume.
static void copy_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const volume_job job = *(const volume_job*)state;
  for (int64_t first = 0; first < job.args.channels; first += STRIP) {
    const int64_t last = pcops_min(first + STRIP, job.args.channels);
    for (int64_t row = begin; row < end; row++) copy_voxel(&job.args, row, first, last, job.fault);
  }
}

pcops_status PCOPS_VARIANT(pcops_voxel_volume)(pcops_context* ctx,
                                               const pcops_voxel_volume_args* a) {
  volume_job job = {*a, ctx->fault};
  pcops_parallel(ctx, a->rows, CHUNK_ELEMENTS / a->channels + 1, copy_chunk, &job);
  return PCOPS_OK;
}
