// The methods of a search, and the choice among them.
#pragma once

#include "common/neighbors/kernels.h"
#include "common/neighbors/search.h"
#include "cuda/base/runtime.cuh"

namespace pcops {

// The largest k of the kernels that give each query a thread.
constexpr int kPacketNeighbors = 16, kPacketBallSlots = 64;

// A pool of k entries has room for this many more.
constexpr int kPoolQueue = 64;
// A block's pools take up to this many bytes, or else it has only one.
inline int block_pool_bytes(const DeviceInfo& device) { return (device.ampere ? 72 : 40) * 1024; }
// The queries that a block measures at once when it searches by brute force.
constexpr int kBlockQueries = 32;
constexpr int kMostSharingWarps = 16;

// For up to three dimensions.
struct Method {
  bool packets;          // each query has a thread rather than a warp
  bool indexed;          // a search walks the tree rather than scanning every point
  bool selects = false;  // instead of either, a radix selection among all points

  // Both families list their five kernels in this order, from `warp_scan` on.
  pcops_kernel kernel(pcops_kernel warp_scan) const {
    return static_cast<pcops_kernel>(warp_scan + (selects ? 4 : 2 * packets + indexed));
  }
  static Method of(pcops_kernel kernel, pcops_kernel warp_scan) {
    const int place = kernel - warp_scan;
    return {place / 2 == 1, place % 2 == 1, place == 4};
  }
};

Method choose_method(const pcops_knn_args& args, const DeviceInfo& device);
Method choose_method(const pcops_ball_query_args& args, const DeviceInfo& device);

// For more dimensions: CUDA_KNN_FEATURES or CUDA_KNN_SELECT.
pcops_kernel choose_for_features(const pcops_search_args& args, const DeviceInfo& device);

// How many warps share each query's walk: a power of two.
unsigned sharing_warps(const pcops_knn_args& args, Method method, const DeviceInfo& device);

// Serves any k and any number of dimensions.
pcops_status search_by_selection(pcops_context* ctx, const pcops_search_args& args);

// How many candidates a query may keep for the sort that ends a selection.
inline int64_t selection_capacity(const pcops_knn_args& args) {
  return pcops_clamp(args.pairs.points.size, 1, 2 * args.k + 256);
}

}  // namespace pcops
