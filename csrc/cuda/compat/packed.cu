// Thins balls with a thread for each, and lists edges and queries voxels with a warp for each row.
#include "common/compat/packed.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

__global__ void thin_balls(const pcops_pointops_thin_args a, ball_member* lists,
                           const pcops_fault_flag fault) {
  for (int64_t row = thread_index(); row < a.m; row += thread_count()) {
    thin_ball(&a, row, lists + row * a.width, fault);
  }
}

__global__ void list_rows(const pcops_list_edges_args a) {
  for (int64_t row = thread_index() / 32; row < a.m; row += thread_count() / 32) {
    const uint64_t first = a.edges && row > 0 ? a.ends[row - 1] : 0;
    int64_t count = 0;
    for (int64_t j = lane_index(); j - lane_index() < a.k; j += 32) {
      const int64_t neighbor = j < a.k ? a.table[row * a.k + j] : -1;
      const bool kept = neighbor >= 0 && (neighbor != row || a.loops);
      const unsigned lanes = __ballot_sync(kFullWarp, kept);
      const int64_t place = count + count_below(lanes);
      if (const uint64_t at = first + place; a.edges && kept && place < a.most && at < a.count) {
        a.edges[at] = a.neighbors_first ? neighbor : row;
        a.edges[a.count + at] = a.neighbors_first ? row : neighbor;
      }
      count += __popc(lanes);
    }
    if (!a.edges && lane_index() == 0) a.ends[row] = pcops_min(count, a.most);
  }
}

__global__ void query_windows(const pcops_voxel_query_args a, const pcops_fault_flag fault) {
  constexpr int kInFlight = 4;
  const auto height = static_cast<unsigned>(a.shape[1]), width = static_cast<unsigned>(a.shape[2]);
  for (int64_t row = thread_index() / 32; row < a.m; row += thread_count() / 32) {
    const voxel_window window = window_of(&a, row, fault);
    int32_t* out = a.idx + row * a.k;
    int count = 0, first = -1;
    for (unsigned base = 0; base < window.cells && count < a.k; base += 32 * kInFlight) {
      int found[kInFlight];
#pragma unroll
      for (int f = 0; f < kInFlight; f++) {
        const unsigned cell = base + 32 * f + lane_index(), line = cell / window.side[2];
        const unsigned z = line / window.side[1], y = line - z * window.side[1];
        const unsigned at = (z * height + y) * width + cell - line * window.side[2];
        found[f] = cell < window.cells ? window.corner[at] : -1;
      }
#pragma unroll
      for (int& entry : found) entry = voxel_in_ball(&a, row, entry, fault);
#pragma unroll
      for (const int entry : found) {
        const unsigned lanes = __ballot_sync(kFullWarp, entry >= 0);
        if (lanes == 0) continue;
        if (count == 0) first = from_lane(entry, __ffs(lanes) - 1);
        if (const int at = count + count_below(lanes); entry >= 0 && at < a.k) out[at] = entry;
        count += __popc(lanes);
      }
    }
    for (int64_t at = count + lane_index(); at < (count > 0 ? a.k : 1); at += 32) out[at] = first;
  }
}

}  // namespace

extern "C" pcops_status pcops_pointops_thin_cuda(pcops_context* ctx,
                                                 const pcops_pointops_thin_args* a) {
  // Each thread walks a list of its own, so small blocks spread the lists over more caches.
  constexpr int kThreads = 32;
  ball_member* lists;
  PCOPS_TRY_ALLOCATE(ctx, lists, a->m * a->width);
  return launch(ctx, thin_balls, {blocks_for(a->m, kThreads), kThreads}, *a, lists, ctx->fault);
}

extern "C" pcops_status pcops_list_edges_cuda(pcops_context* ctx, const pcops_list_edges_args* a) {
  return launch(ctx, list_rows, over(32 * a->m), *a);
}

extern "C" pcops_status pcops_voxel_query_cuda(pcops_context* ctx,
                                               const pcops_voxel_query_args* a) {
  return launch(ctx, query_windows, over(32 * a->m), *a, ctx->fault);
}

}  // namespace pcops
