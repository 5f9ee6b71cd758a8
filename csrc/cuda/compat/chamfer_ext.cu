// Writes the chamfer extension's distances and indices.
#include "common/compat/chamfer_ext.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

// A row of blocks for each side.
__global__ void match_points(const chamfer_ext_matches a) {
  const chamfer_ext_side side = blockIdx.y == 0 ? a.sides[0] : a.sides[1];
  const int64_t i = thread_index();
  if (i < side.pairs.batch * side.pairs.query.size)
    chamfer_ext_match_at(&side, static_cast<uint32_t>(i));
}

}  // namespace

extern "C" pcops_status pcops_chamfer_ext_match_cuda(pcops_context* ctx,
                                                     const chamfer_ext_matches* a) {
  const pcops_cloud_pairs& pairs = a->sides[0].pairs;
  const int64_t most = pairs.batch * pcops_max(pairs.query.size, pairs.points.size);
  return launch(ctx, match_points, {dim3(blocks_for(most, kThreads), 2), kThreads}, *a);
}

}  // namespace pcops
