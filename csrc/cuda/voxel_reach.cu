#include "common/voxel_reach.h"
#include "cuda/sort.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kKeepThreads = 512;

// Also empties the set and the summary, which saves two launches.
__global__ void __launch_bounds__(kThreads) expand_voxels(const reach_job job) {
  const int64_t row = thread_index();
  if (row == 0) *job.args.summary = empty_summary();
  for (int64_t bucket = row; bucket < job.set.buckets; bucket += thread_count()) {
    reinterpret_cast<uint4*>(job.set.slots)[bucket] = {EMPTY_SLOT, EMPTY_SLOT, EMPTY_SLOT,
                                                       EMPTY_SLOT};
  }
  if (row < job.args.rows) reach_expand(&job, row);
}

// Lists each distinct candidate once. A block adds to the summary once.
__global__ void __launch_bounds__(kKeepThreads) keep_distinct(const reach_job job) {
  __shared__ pcops_voxel_summary block;
  __shared__ int32_t start;
  if (threadIdx.x == 0) block = empty_summary();
  __syncthreads();
  const int64_t row = thread_index();
  const voxel v = row < job.candidate_rows ? voxel_load(job.set.voxels, row) : no_voxel();
  const bool kept = v.at[0] >= 0 && voxel_set_insert(&job.set, v, row);
  for (int i = 0; i < 4; i++) {
    const int32_t low = __reduce_min_sync(kFullWarp, kept ? v.at[i] : INT32_MAX);
    const int32_t high = __reduce_max_sync(kFullWarp, kept ? v.at[i] : INT32_MIN);
    if (threadIdx.x % 32 == 0) {
      atomicMin(&block.low[i], low);
      atomicMax(&block.high[i], high);
    }
  }
  const int32_t place = kept ? atomicAdd(&block.count, 1) : 0;
  __syncthreads();
  if (block.count == 0) return;
  pcops_voxel_summary* all = job.args.summary;
  if (threadIdx.x == 0) start = atomicAdd(&all->count, block.count);
  if (const unsigned i = threadIdx.x - 32; i < 4) {
    atomicMin(&all->low[i], block.low[i]);
    atomicMax(&all->high[i], block.high[i]);
  }
  __syncthreads();
  if (kept) job.args.found[start + place] = static_cast<int32_t>(row);
}

__global__ void __launch_bounds__(kThreads)
    pack_keys(const pcops_voxel_sort_args a, const int32_t* order, const voxel_key key,
              uint64_t* keys, const pcops_fault_flag fault) {
  const int64_t n = thread_index();
  if (n < a.summary.count) keys[n] = voxel_key_of(&key, sort_candidate(&a, order[n], fault));
}

__global__ void __launch_bounds__(kThreads)
    gather_voxels(const pcops_voxel_sort_args a, const int32_t* order,
                  const pcops_fault_flag fault) {
  const int64_t n = thread_index();
  if (n < a.summary.count) voxel_store(a.sorted, n, sort_candidate(&a, order[n], fault));
}

}  // namespace

extern "C" pcops_status pcops_voxel_reach_cuda(pcops_context* ctx,
                                               const pcops_voxel_reach_args* a) {
  reach_job job;
  PCOPS_TRY(reach_job_start(ctx, a, &job));
  PCOPS_TRY(launch(ctx, expand_voxels, {blocks_for(a->rows, kThreads), kThreads}, job));
  return launch(ctx, keep_distinct, {blocks_for(job.candidate_rows, kKeepThreads), kKeepThreads},
                job);
}

extern "C" pcops_status pcops_voxel_sort_cuda(pcops_context* ctx, const pcops_voxel_sort_args* a) {
  const int64_t count = a->summary.count;
  const Shape shape = {blocks_for(count, kThreads), kThreads};
  uint64_t* packed = nullptr;
  PCOPS_SCRATCH(ctx, packed, 3 * count);
  voxel_key keys[2];
  const int key_count = voxel_keys_for(&a->summary, keys);
  const int32_t* order = a->found;
  for (int i = 0; i < key_count && keys[i].bits > 0; i++) {
    int32_t* sorted = reinterpret_cast<int32_t*>(packed + 2 * count) + i * count;
    PCOPS_TRY(launch(ctx, pack_keys, shape, *a, order, keys[i], packed, ctx->fault));
    PCOPS_TRY(sort_pairs(ctx, packed, order, packed + count, sorted, count, 0, keys[i].bits));
    order = sorted;
  }
  return launch(ctx, gather_voxels, shape, *a, order, ctx->fault);
}

}  // namespace pcops
