// Points, boxes and the distances between them.
#pragma once

#include "common/distance.h"
#include "common/neighbors/search.h"
#include "cuda/base/warp.cuh"

namespace pcops {

// A point and its index. One that is not finite, or lies past its cloud's length, is all NaN.
template <typename T>
struct alignas(16) Site {
  T x, y, z;
  int index;
};

// Fewer axes are placed so that the distance rounds as one FMA per axis does.
template <typename T>
__device__ Site<T> load_site(const T* cloud, int dim, int index) {
  const T* row = cloud + int64_t{index} * dim;
  if (dim == 3) return {row[0], row[1], row[2], index};
  return {dim == 2 ? row[1] : 0, row[0], 0, index};
}

// One cloud of a batch.
template <typename T>
struct Cloud {
  const T* data;
  int dim, length;

  __device__ Cloud(const pcops_clouds& clouds, int64_t b, int64_t dim, pcops_fault_flag fault)
      : data(static_cast<const T*>(clouds.data) + b * clouds.size * dim),
        dim(static_cast<int>(dim)),
        length(static_cast<int>(pcops_length(clouds.lengths, b, clouds.size, fault))) {}

  // Any index may be asked for.
  __device__ Site<T> operator[](unsigned index) const {
    const Site<T> unusable = {NAN, NAN, NAN, static_cast<int>(index)};
    if (index >= static_cast<unsigned>(length)) return unusable;
    const Site<T> p = load_site(data, dim, static_cast<int>(index));
    return isfinite(p.x) && isfinite(p.y) && isfinite(p.z) ? p : unusable;
  }
};

// The low corner's `index` is the lowest usable one inside.
template <typename T>
struct Box {
  Site<T> low, high;

  static __device__ Box empty() {
    return {{INFINITY, INFINITY, INFINITY, PCOPS_NO_POINT}, {-INFINITY, -INFINITY, -INFINITY, 0}};
  }

  static __device__ Box around(Site<T> p) { return isnan(p.x) ? empty() : Box{p, p}; }

  __device__ Box union_in_warp() const {
    return {{warp_lowest(low.x), warp_lowest(low.y), warp_lowest(low.z),
             __reduce_min_sync(kFullWarp, low.index)},
            {warp_highest(high.x), warp_highest(high.y), warp_highest(high.z), 0}};
  }
};

__device__ inline float squared_norm(float x, float y, float z) { return pcops_dist2_f32(x, y, z); }
__device__ inline double squared_norm(double x, double y, double z) {
  return pcops_dist2_f64(x, y, z);
}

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

}  // namespace pcops
