// The methods of a search in up to three dimensions, and the choice among them.
#pragma once

#include "common/neighbors/search.h"
#include "cuda/base/runtime.cuh"

namespace pcops {

// The largest k of the kernels that give each query a thread.
constexpr int kPacketNeighbors = 16, kPacketBallSlots = 64;

struct Method {
  bool packets;  // each query has a thread rather than a warp
  bool indexed;  // a search walks the tree rather than scanning every point

  // Both families list their four kernels in this order, from `warp_scan` on.
  pcops_kernel kernel(pcops_kernel warp_scan) const {
    return static_cast<pcops_kernel>(warp_scan + 2 * packets + indexed);
  }
  static Method of(pcops_kernel kernel, pcops_kernel warp_scan) {
    return {kernel - warp_scan >= 2, (kernel - warp_scan) % 2 == 1};
  }
};

Method choose_method(const pcops_knn_args& args);
Method choose_method(const pcops_ball_query_args& args);

}  // namespace pcops
