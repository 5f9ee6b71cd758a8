// Finds each point's voxel, and its trilinear weights.
//
// Variants: any
#include "common/voxels/points.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK_POINTS = 2048 };

typedef struct {
  const pcops_voxel_cells_args* args;
  pcops_fault_flag fault;
} cells_job;

static void cells_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const cells_job* job = state;
  const pcops_voxel_cells_args a = *job->args;
  const voxel_grid bounds = voxel_grid_of(a.shape);
  for (int64_t p = begin; p < end; p++) {
    voxel_store(a.cells, p, cell_of_point(&a, &bounds, p, job->fault));
  }
}

pcops_status PCOPS_VARIANT(pcops_voxel_cells)(pcops_context* ctx, const pcops_voxel_cells_args* a) {
  cells_job job = {a, ctx->fault};
  pcops_parallel(ctx, a->grid.count, CHUNK_POINTS, cells_chunk, &job);
  return PCOPS_OK;
}

static void weights_chunk(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_voxel_weights_args a = *(const pcops_voxel_weights_args*)state;
  for (int64_t p = begin; p < end; p++) weights_of_point(&a, p);
}

pcops_status PCOPS_VARIANT(pcops_voxel_weights)(pcops_context* ctx,
                                                const pcops_voxel_weights_args* a) {
  pcops_parallel(ctx, a->grid.count, CHUNK_POINTS, weights_chunk, (void*)a);
  return PCOPS_OK;
}
