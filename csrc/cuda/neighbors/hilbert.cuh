// Places the points of a cloud on the Hilbert curve.
#pragma once

#include "common/neighbors/hilbert.h"
#include "cuda/neighbors/geometry.cuh"

namespace pcops {

// A grid fitted to 32 sampled points. Along each axis, the distance from the nearest sample counts
// in full while it is small and then saturates, so that outliers and the gaps between far-apart
// clusters take few cells. If two samples lie far closer than is usual, they are in a cluster that
// would fill one cell, and the same is added again on their scale. Only speed depends on the fit.
template <typename T>
struct FittedGrid {
  // Distances saturate at this many times the usual gap between samples.
  static constexpr int kReach = 32;
  // Gaps are on different scales if one is this many times the other.
  static constexpr int kScaleRatio = 100;
  // A cluster matters in a cloud of this many points, and its scale has this weight.
  static constexpr int kLeastClustered = 8192;
  static constexpr float kFineWeight = 1.0F / 16;

  T knots[3][32];                         // the samples' coordinates, ascending
  float position[3][32];                  // of each knot
  T median[3], quartile[3], smallest[3];  // of each axis's gaps, the smallest being above 0
  T closest;                              // the least distance between two samples that is not 0
  T scale, fine_scale;
  float extent[3];

  // For a whole block of at least four warps, on a FittedGrid in shared memory.
  __device__ void fit(const Cloud<T>& cloud) {
    const int axis = warp_index(), lane = lane_index();
    T gap = 0;
    if (axis == 3) {
      const T least = cloud.length < kLeastClustered ? T{INFINITY} : least_distance(sample(cloud));
      if (lane == 0) closest = least;
    } else if (axis < 3) {
      const Site<T> p = sample(cloud);
      const T at = isnan(p.x) ? T{INFINITY} : axis == 0 ? p.x : axis == 1 ? p.y : p.z;
      const T knot = knots[axis][lane] = sort_lanes(at);
      gap = knot - from_lane(knot, max(lane - 1, 0));
      gap = isfinite(gap) ? gap : 0;
      const T sorted = sort_lanes(gap);
      const int zeros = __popc(__ballot_sync(kFullWarp, sorted == 0));
      if (lane == 16) median[axis] = sorted;
      if (lane == 24) quartile[axis] = sorted;
      if (lane == min(zeros, 31)) smallest[axis] = zeros < 32 ? sorted : T{INFINITY};
    }
    __syncthreads();
    if (axis < 3) {
      T usual = fmax(fmax(median[0], median[1]), median[2]);
      if (usual == 0) usual = fmin(fmin(smallest[0], smallest[1]), smallest[2]);
      const T wide = fmax(fmax(quartile[0], quartile[1]), quartile[2]);
      if (closest < wide / kScaleRatio && usual < wide / kScaleRatio) usual = wide;
      const T fine = closest < usual / kScaleRatio ? T{0.25} / closest : 0;
      const T fitted = isfinite(usual) ? T{1} / kReach / usual : 1;
      const float sum = warp_inclusive_sum(2 * stretch(gap / 2, fitted, fine));
      const float margin = fine > 0 ? 1 + kFineWeight : 1;
      position[axis][lane] = margin + sum;
      if (lane == 31) extent[axis] = 2 * margin + sum;
      if (threadIdx.x == 0) {
        scale = fitted;
        fine_scale = fine;
      }
    }
    __syncthreads();
  }

  // The point's place on a curve of `bits` along each axis; all ones if it is unusable.
  __device__ uint64_t key(Site<T> p, int bits) const {
    if (isnan(p.x)) return (uint64_t{1} << 3 * bits) - 1;
    const float side = static_cast<float>(1 << bits);
    const float cells = __fdividef(side, fmaxf(fmaxf(extent[0], extent[1]), extent[2]));
    const auto cell = [&](int axis, T at) {
      return __float2uint_rz(fminf(locate(axis, at) * cells, side - 1));
    };
    uint32_t x = cell(0, p.x), y = cell(1, p.y), z = cell(2, p.z);
    pcops_hilbert_digits(&x, &y, &z, bits);
    const uint64_t top = bits > 10 ? pcops_interleave(x >> 10, y >> 10, z >> 10) : 0;
    return top << 30 | pcops_interleave(x, y, z);
  }

 private:
  static __device__ float saturate(T distance) {
    const float t = fminf(static_cast<float>(distance), 1e9F);
    return __fdividef(t, 1 + t);
  }

  static __device__ float stretch(T distance, T scale, T fine_scale) {
    const float coarse = saturate(distance * scale);
    return fine_scale > 0 ? coarse + kFineWeight * saturate(distance * fine_scale) : coarse;
  }

  // Between the lanes' points, along the axis on which two differ most.
  static __device__ T least_distance(Site<T> p) {
    T least = INFINITY;
#pragma unroll 4
    for (int step = 1; step <= 16; step++) {
      const auto apart = [&](T at) { return fabs(at - from_lane(at, lane_index() + step)); };
      const T distance = fmax(fmax(apart(p.x), apart(p.y)), apart(p.z));
      if (distance > 0 && distance < least) least = distance;
    }
    return warp_lowest(least);
  }

  // A usable point from this lane's share of the cloud, or else from anywhere, if one is found.
  static __device__ Site<T> sample(const Cloud<T>& cloud) {
    uint32_t hash = (lane_index() + 1) * 0x9e3779b9U;
    Site<T> p = cloud[__umulhi(lane_index() << 27 | hash >> 5, cloud.length)];
    for (int attempt = 0; attempt < 16 && isnan(p.x); attempt++) {
      hash = hash * 1664525U + 1013904223U;
      p = cloud[__umulhi(hash, cloud.length)];
    }
    return p;
  }

  __device__ float locate(int axis, T at) const {
    const T* knot = knots[axis];
    int i = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) i += knot[i + step] <= at ? step : 0;
    if (i < 31 && knot[i + 1] - at < at - knot[i]) i++;
    const T offset = at - knot[i];
    return position[axis][i] +
           copysignf(stretch(fabs(offset), scale, fine_scale), static_cast<float>(offset));
  }
};

}  // namespace pcops
