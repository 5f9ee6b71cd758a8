// One cloud of a batch, as a kernel reads it.
#pragma once

#include "common/clouds.h"
#include "common/distance.h"
#include "cuda/base/warp.cuh"

namespace pcops {

__device__ inline float squared_norm(float x, float y, float z) { return pcops_dist2_f32(x, y, z); }
__device__ inline double squared_norm(double x, double y, double z) {
  return pcops_dist2_f64(x, y, z);
}

// A point and its index. One that is not finite, or lies past its cloud's length, is all NaN.
template <typename T>
struct alignas(16) Site {
  T x, y, z;
  int index;
};

template <typename T>
__device__ Site<T> load_site(const T* cloud, int dim, int index) {
  const T* row = cloud + int64_t{index} * dim;
  // The usual case stands apart, so that its three loads have constant offsets.
  if (dim == 3) return {PCOPS_XYZ(row, 3), index};
  return {PCOPS_XYZ(row, dim), index};
}

template <typename T>
struct Cloud {
  const T* data;
  int dim, length;

  __device__ Cloud(const pcops_clouds& clouds, int64_t b, int64_t dim, pcops_fault_flag fault)
      : data(CLOUD_POINTS(T, &clouds, b, dim)),
        dim(static_cast<int>(dim)),
        length(static_cast<int>(cloud_length(&clouds, b, fault))) {}

  __device__ const T* row(int i) const { return data + int64_t{i} * dim; }

  // For up to three dimensions. Any index may be asked for.
  __device__ Site<T> operator[](unsigned index) const {
    const Site<T> unusable = {NAN, NAN, NAN, static_cast<int>(index)};
    if (index >= static_cast<unsigned>(length)) return unusable;
    const Site<T> p = load_site(data, dim, static_cast<int>(index));
    return isfinite(p.x) && isfinite(p.y) && isfinite(p.z) ? p : unusable;
  }
};

}  // namespace pcops
