// Builds the neighbour table between two given sets of voxels.
#include "common/voxels/table.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kSearchWarps = 4;

// Also writes the offsets that are not searched: the centre, and -1 for the search to mirror into.
__global__ void __launch_bounds__(kThreads) insert_voxels(const __grid_constant__ table_job job) {
  const int64_t row = thread_index(), n = job.args.query_rows;
  const voxel v = row < job.args.rows ? voxel_load(job.args.coords, row) : no_voxel();
  if (row < n) {
    const bool live = row < table_live(&job, true);
    for (int k = job.searched; k < job.volume; k++) {
      job.args.table[k * n + row] = k == job.searched && live ? row : -1;
    }
    if (job.queries.buckets > 0 && live) {
      table_insert(&job, true, voxel_load(job.args.queries, row), row);
    }
  }
  if (row >= table_live(&job, false)) return;
  filter_add(&job.filter, v);
  table_insert(&job, false, v, row);
}

// A warp takes 32 queries and one box. Their likely neighbours are queued, so that the lanes share
// the searches evenly, and each search leaves its result in the queue for whole lines to be
// written.
__global__ void __launch_bounds__(32 * kSearchWarps)
    search_voxels(const __grid_constant__ table_job job, int boxes_y, int boxes_z, int room) {
  extern __shared__ int32_t queues[];
  int32_t* queue = queues + warp_index() * room;
  const int lane = lane_index(), index = blockIdx.y;
  const table_box box = gridDim.y == 1 ? table_box_at(&job, 0, 0, 0)
                                       : table_box_at(&job, index / boxes_z / boxes_y,
                                                      index / boxes_z % boxes_y, index % boxes_z);
  const int64_t q = thread_index(), n = job.args.query_rows;
  const uint32_t wanted[2] = {__ballot_sync(kFullWarp, table_offset(&job, &box, lane) >= 0),
                              __ballot_sync(kFullWarp, table_offset(&job, &box, 32 + lane) >= 0)};
  const voxel corner = table_corner(&job, &box, voxel_load(job.args.queries, pcops_min(q, n - 1)));
  const uint64_t found =
      q < table_live(&job, true) ? filter_box(&job.filter, corner, box.extent) : 0;
  const uint32_t likely[2] = {static_cast<uint32_t>(found) & wanted[0],
                              static_cast<uint32_t>(found >> 32) & wanted[1]};

  const int own = __popc(likely[0]) + __popc(likely[1]);
  const int end = warp_inclusive_sum(own);
  int32_t* next = queue + end - own;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    for (uint32_t left = likely[half]; left != 0; left &= left - 1) {
      *next++ = lane * BRICK_VOXELS + half * 32 + __ffs(left) - 1;
    }
  }
  __syncwarp();

  const int total = __shfl_sync(kFullWarp, end, 31);
  for (int at = lane; at - lane < total; at += 32) {
    const uint32_t task = at < total ? queue[at] : 0;
    const int owner = task / BRICK_VOXELS, bit = task % BRICK_VOXELS;
    voxel start;
#pragma unroll
    for (int i = 0; i < 4; i++) start.at[i] = __shfl_sync(kFullWarp, corner.at[i], owner);
    if (at >= total) continue;
    const int32_t row = voxel_set_find(&job.coords, table_neighbor(&job, start, bit));
    queue[at] = row;
    table_mirror(&job, table_offset(&job, &box, bit), q - lane + owner, row);
  }
  __syncwarp();

  if (q >= n) return;
  next -= own;
  const int32_t* size = job.args.window.size;
  for (int x = 0; x < box.extent[0]; x++) {
    uint32_t plane = (x < 2 ? likely[0] : likely[1]) >> x % 2 * 16;
    for (int y = 0; y < box.extent[1]; y++, plane >>= BRICK_SIDE) {
      const int k = ((box.first[0] + x) * size[1] + box.first[1] + y) * size[2] + box.first[2];
      const int count = min(box.extent[2], job.searched - k);
      int32_t* out = job.args.table + k * n + q;
#pragma unroll
      for (int z = 0; z < BRICK_SIDE; z++, out += n) {
        if (z < count) *out = plane >> z & 1 ? *next++ : -1;
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads) finish_twins(const __grid_constant__ table_job job) {
  if (*job.distinct == 0 && thread_index() < job.args.rows) table_finish_twin(&job, thread_index());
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
  if (job.searched == 0 || a->query_rows == 0) return PCOPS_OK;
  const int boxes_y = table_boxes(&job, 1), boxes_z = table_boxes(&job, 2);
  const table_box largest = table_box_at(&job, 0, 0, 0);
  const int room =
      32 * min(largest.extent[0] * largest.extent[1] * largest.extent[2], job.searched);
  const dim3 grid(blocks_for(a->query_rows, 32 * kSearchWarps),
                  table_boxes(&job, 0) * boxes_y * boxes_z);
  const Shape shape = {grid, 32 * kSearchWarps, kSearchWarps * room * sizeof(int32_t)};
  PCOPS_TRY(launch(ctx, search_voxels, shape, job, boxes_y, boxes_z, room));
  return job.centre < 0 ? PCOPS_OK : launch(ctx, finish_twins, {blocks, kThreads}, job);
}

}  // namespace pcops
