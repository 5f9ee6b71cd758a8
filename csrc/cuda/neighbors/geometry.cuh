// Balls and bounding boxes, and the distances between them and points.
#pragma once

#include "common/neighbors/search.h"
#include "cuda/base/cloud.cuh"

namespace pcops {

// The low corner's `index` is the lowest usable one inside.
template <typename T>
struct Box {
  Site<T> low, high;

  static __device__ Box empty() {
    return {{INFINITY, INFINITY, INFINITY, PCOPS_NO_POINT}, {-INFINITY, -INFINITY, -INFINITY, 0}};
  }

  static __device__ Box around(Site<T> p) { return isnan(p.x) ? empty() : Box{p, p}; }

  __device__ Box union_in_warp() const {
    return {{warp_lowest(low.x), warp_lowest(low.y), warp_lowest(low.z), reduce_min(low.index)},
            {warp_highest(high.x), warp_highest(high.y), warp_highest(high.z), 0}};
  }
};

template <typename T>
__device__ T dist2_between(Site<T> a, Site<T> b) {
  return squared_norm(a.x - b.x, a.y - b.y, a.z - b.z);
}

// No more than the rounded distance between any point in `a` and any in `b`.
template <typename T>
__device__ T dist2_between(Box<T> a, Box<T> b) {
  const auto gap = [](T below, T above) { return fmax(fmax(below, above), T{0}); };
  return squared_norm(gap(b.low.x - a.high.x, a.low.x - b.high.x),
                      gap(b.low.y - a.high.y, a.low.y - b.high.y),
                      gap(b.low.z - a.high.z, a.low.z - b.high.z));
}

template <typename T>
__device__ T dist2_between(Site<T> p, Box<T> box) {
  return dist2_between(Box<T>{p, p}, box);
}

// A ball holds what lies from `inner` to `outer`, and also what is no further than `core`.
template <typename T>
struct Ball {
  T inner, outer, core;  // squared

  template <typename Args>
  explicit __device__ Ball(const Args& args)
      : inner(static_cast<T>(args.min_radius) * static_cast<T>(args.min_radius)),
        outer(static_cast<T>(args.radius) * static_cast<T>(args.radius)),
        core(args.keep_coincident ? 0 : -1) {}

  __device__ bool holds(T dist2) const {
    return (inner <= dist2 && dist2 < outer) || dist2 <= core;
  }
};

}  // namespace pcops
