#include "common/voxel_table.h"
#include "cuda/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

// Also writes the offsets that are not searched: the centre, and -1 for the search to mirror into.
__global__ void __launch_bounds__(kThreads) insert_voxels(const table_job job) {
  const int64_t row = thread_index();
  if (row < job.args.query_rows) {
    for (int k = job.searched; k < job.volume; k++) {
      job.args.table[k * job.args.query_rows + row] = k == job.searched ? row : -1;
    }
    if (job.queries.buckets > 0) table_insert(&job, &job.queries, row);
  }
  if (row < job.args.rows) table_insert(&job, &job.coords, row);
}

// A thread searches one query's run of offsets along z, whose buckets are adjacent.
__global__ void __launch_bounds__(kThreads) search_voxels(const table_job job) {
  const int64_t query = thread_index();
  if (query >= job.args.query_rows) return;
  const pcops_window& w = job.args.window;
  const int jx = blockIdx.z, jy = blockIdx.y, first = (jx * w.size[1] + jy) * w.size[2];
  const int count = min(w.size[2], job.searched - first);
  if (count <= 0) return;
  const voxel from = voxel_load(job.args.queries, query);
  for (int jz = 0; jz < count; jz++) {
    voxel v = from;
    const bool fits = table_neighbor(&w, &v, jx, jy, jz);
    table_record(&job, first + jz, query,
                 fits ? voxel_set_find(&job.coords, v, voxel_set_hash(&job.coords, v)) : -1);
  }
}

}  // namespace

extern "C" pcops_status pcops_voxel_table_cuda(pcops_context* ctx,
                                               const pcops_voxel_table_args* a) {
  table_job job = table_job_for(ctx, a);
  size_t bytes = 0;
  PCOPS_TRY(table_job_allocate(ctx, &job, &bytes));
  PCOPS_TRY(fill_bytes(ctx, job.coords.slots, 0xff, bytes));
  const unsigned blocks = blocks_for(pcops_max(a->rows, a->query_rows), kThreads);
  PCOPS_TRY(launch(ctx, insert_voxels, {blocks, kThreads}, job));
  if (job.searched == 0) return PCOPS_OK;
  const int32_t* size = a->window.size;
  const dim3 grid(blocks_for(a->query_rows, kThreads), size[1],
                  pcops_ceil_div(job.searched, size[1] * size[2]));
  return launch(ctx, search_voxels, {grid, kThreads}, job);
}

}  // namespace pcops
