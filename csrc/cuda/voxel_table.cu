#include <cstdlib>
#include "common/voxel_table.h"
#include "cuda/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 8;  // filter words in flight per thread

// Also writes the offsets that are not searched: the centre, and -1 for the search to mirror into.
__global__ void __launch_bounds__(kThreads) insert_voxels(const table_job job) {
  const int64_t row = thread_index();
  if (row < job.args.query_rows) {
    for (int k = job.searched; k < job.volume; k++) {
      job.args.table[k * job.args.query_rows + row] = k == job.searched ? row : -1;
    }
    if (job.queries.buckets > 0) table_insert(&job, &job.queries, row);
  }
  if (row >= job.args.rows) return;
  filter_add(&job, row);
  table_insert(&job, &job.coords, row);
}

// Bit i tells whether `query` may have a neighbour at offsets[i]. Offsets that follow one another
// mostly lie in one brick, whose word is loaded once.
__device__ unsigned likely_offsets(const table_job& job, voxel query, const voxel* offsets,
                                   int count) {
  unsigned likely = 0;
  uint32_t last_place = UINT32_MAX;
  uint64_t word = 0;
  for (int first = 0; first < count; first += kLoads) {
    uint64_t words[kLoads];
    int bits[kLoads];
    bool fresh[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; i++) {
      const voxel v = table_neighbor(&job.args.window, query, offsets[first + i]);
      const uint32_t place = filter_word(&job, v);
      bits[i] = filter_bit(v);
      fresh[i] = place != last_place && first + i < count;
      words[i] = fresh[i] ? __ldg(job.filter + place) : 0;
      last_place = place;
    }
#pragma unroll
    for (int i = 0; i < kLoads; i++) {
      if (fresh[i]) word = words[i];
      likely |= static_cast<unsigned>(~word >> bits[i] & 1) << (first + i);
    }
  }
  return likely & (kFullWarp >> (32 - count));
}

// A thread takes one query and `share` offsets, at most 32.
__global__ void __launch_bounds__(kThreads) search_voxels(const table_job job, int share) {
  __shared__ alignas(16) voxel offsets[32];
  const int first = blockIdx.y * share, count = min(share, job.searched - first);
  const int64_t q = thread_index(), n = job.args.query_rows;
  const voxel query = q < n ? voxel_load(job.args.queries, q) : no_voxel();
  if (const int i = threadIdx.x; i < 32) {
    offsets[i] = table_offset(&job.args.window, first + min(i, count - 1));
  }
  __syncthreads();
  if (q >= n) return;
  for (int i = 0; i < count; i++) job.args.table[(first + i) * n + q] = -1;
  for (unsigned left = likely_offsets(job, query, offsets, count); left != 0; left &= left - 1) {
    const int i = __ffs(left) - 1;
    table_search(&job, first + i, offsets[i], q, query);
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
  const int share = getenv("SHARE") ? atoi(getenv("SHARE")) : 16;
  const dim3 grid(blocks_for(a->query_rows, kThreads), pcops_ceil_div(job.searched, share));
  return launch(ctx, search_voxels, {grid, kThreads}, job, share);
}

}  // namespace pcops
