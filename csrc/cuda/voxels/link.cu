// Makes a layer's output voxels and links them to its inputs, in one cooperative launch.
#include "common/voxels/link.h"

#include "cuda/voxels/sort.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

// Sets every bit, with the whole grid.
__device__ void clear(void* memory, int64_t words) {
  const int64_t packs = aligned(memory, sizeof(int4)) ? words / 4 : 0;
  for (int64_t i = thread_index(); i < packs; i += thread_count()) {
    static_cast<int4*>(memory)[i] = {-1, -1, -1, -1};
  }
  for (int64_t i = packs * 4 + thread_index(); i < words; i += thread_count()) {
    static_cast<int32_t*>(memory)[i] = -1;
  }
}

// Also empties the sets and the counts, which saves two launches.
__global__ void __launch_bounds__(kThreads)
    expand_levels(const __grid_constant__ link_job job, int levels, int32_t* counts) {
  const int64_t row = thread_index();
  if (row < levels) counts[row] = 0;
  clear(job.set.slots, levels * voxel_set_slots(&job.set));
  if (row < job.from.rows) link_expand_levels(&job, levels, row);
}

// A duplicate at one level is a duplicate at the next, so only leaders go on.
__global__ void __launch_bounds__(kThreads)
    count_leaders(const __grid_constant__ link_job job, int levels, int32_t* counts) {
  const int64_t candidate = thread_index();
  int led = 0;
  while (candidate < job.count && led < levels && link_enter(&job, led, candidate)) led++;
  for (int level = 0; level < levels; level++) {
    const int count = __syncthreads_count(level < led);
    if (threadIdx.x == 0 && count > 0) atomicAdd(counts + level, count);
  }
}

// Hands the leaders to the sort. A block takes its part of the list in one step.
__device__ void list_leaders(const link_job& job, const VoxelSort& sort, int* listed) {
  __shared__ int count, start;
  if (threadIdx.x == 0) count = 0;
  const int64_t own = dealt_thread_index();
  for (int64_t first = 0; first < job.count; first += thread_count()) {
    const int64_t candidate = first + own;
    const bool leads = candidate < job.count && link_enter(&job, 0, candidate);
    const VoxelKey key = key_of(leads ? voxel_load(job.set.voxels, candidate) : no_voxel());
    __syncthreads();
    const int place = leads ? atomicAdd(&count, 1) : 0;
    __syncthreads();
    if (threadIdx.x == 0) {
      start = atomicAdd(listed, count);
      count = 0;
    }
    __syncthreads();
    if (leads && start + place < sort.count) {
      sort.keys[start + place] = key;
      sort.labels[start + place] = static_cast<int>(candidate);
    }
  }
}

__global__ void __launch_bounds__(kSortThreads, 1)
    link_voxels(const __grid_constant__ pcops_link_voxels_args a,
                const __grid_constant__ link_job job, const __grid_constant__ VoxelSort sort,
                int64_t volume, int* listed) {
  const auto grid = cooperative_groups::this_grid();
  const int64_t first = dealt_thread_index(), step = thread_count();
  if (first == 0) *listed = 0;
  for (int64_t row = first; row < a.from.rows; row += step) link_expand_levels(&job, 1, row);
  clear(job.set.slots, voxel_set_slots(&job.set));
  clear(a.table, volume * a.count);
  clear(a.reverse, volume * a.from.rows);
  grid.sync();
  list_leaders(job, sort, listed);
  grid.sync();
  const bool fits = link_fits(&job, &a, *listed, first == 0);
  const int found = fits ? *listed : 0;
  clear(a.voxels + 4 * int64_t{found}, 4 * (a.count - found));
  if (!fits) return;
  sort.first(found).run(grid, [&](int rank, voxel v, int leader) {
    voxel_store(a.voxels, rank, v);
    job.ranks[leader] = rank;
  });
  grid.sync();
  for (int64_t candidate = first; candidate < job.count; candidate += step) {
    link_candidate(&job, &a, candidate);
  }
}

}  // namespace

extern "C" pcops_status pcops_voxel_count_cuda(pcops_context* ctx,
                                               const pcops_voxel_count_args* a) {
  link_job job = link_job_for(ctx, &a->from, a->shapes, a->levels);
  const auto levels = static_cast<int>(a->levels);
  PCOPS_TRY(link_job_allocate(ctx, &job, levels, 0, nullptr));
  PCOPS_TRY(launch(ctx, expand_levels, {blocks_for(a->from.rows, kThreads), kThreads}, job, levels,
                   a->counts));
  return launch(ctx, count_leaders, {blocks_for(job.count, kThreads), kThreads}, job, levels,
                a->counts);
}

extern "C" pcops_status pcops_link_voxels_cuda(pcops_context* ctx,
                                               const pcops_link_voxels_args* a) {
  link_job job = link_job_for(ctx, &a->from, a->shape, 1);
  job.checked = a->checked;
  VoxelSort sort(a->count);
  int32_t* spare = nullptr;
  PCOPS_TRY(link_job_allocate_links(ctx, &job, sort.words() + 1, &spare));
  sort.place(spare);
  const int64_t volume = pcops_voxel_fanout(&a->from.window, true);
  const auto blocks = static_cast<unsigned>(
      pcops_min(pcops_ceil_div(volume * a->from.rows, 1024), device_info(ctx).multiprocessors));
  return launch(ctx, link_voxels, {blocks, kSortThreads, 0, kCooperative}, *a, job, sort, volume,
                spare + sort.words());
}

}  // namespace pcops
