// The gradients of the correlation volume, by the sums of common/stereo/xcorrvol.h and with no
// atomics.
//
// A block keeps the sums of its left windows or pixels in registers while it steps through its
// disparities. Those of the right image slide through it, one column a step, and each is written
// to the block's *trail*, a buffer of partial sums, as it leaves. A later kernel adds up the trails
// in a fixed order.
#pragma once

#include "cuda/stereo/xcorrvol.cuh"

namespace pcops::xcorr {

constexpr int kFields = 2;  // more would not leave the registers for the sums

// The partial sums of one launch. A block leaves a line for each row of its tile and each side:
// entry t is the tile's last column minus t, less the block's first disparity on the right side.
struct Trails {
  Tiling tiling;
  int width, rows;  // of a tile, and of a plane
  bool wanted[2];

  __host__ __device__ int entries(int s) const { return width + s * tiling.chunk; }
  __host__ __device__ int64_t size(int s, int64_t planes) const {
    return wanted[s] ? planes * tiling.chunks * tiling.across * entries(s) * rows : 0;
  }
  __device__ int64_t at(int s, int64_t plane, int chunk, int tile, int y, int t) const {
    const int64_t block = (plane * tiling.chunks + chunk) * tiling.across + tile;
    return (block * entries(s) + t) * rows + y;
  }
  __device__ int64_t own(int s, int y, int t) const {
    return at(s, blockIdx.z, blockIdx.y, blockIdx.x % tiling.across, y, t);
  }

  // Calls visit(i, place) for each partial sum of (y, x + i), for i below kCount.
  template <int kCount, typename Visit>
  __device__ __forceinline__ void for_each(int s, int disps, int64_t plane, int y, int x,
                                           Visit visit) const {
    for (int chunk = 0; chunk < tiling.chunks; chunk++) {
      const int d = chunk * tiling.chunk, first = x + s * d;
      const unsigned filled = width + s * (min(tiling.chunk, disps - d) - 1);
      for (int tile = max(first, 0) / width; tile < tiling.across; tile++) {
        const int entry = tile * width + width - 1 - first;
        if (entry - kCount + 1 >= int(filled)) break;
        const int64_t place = at(s, plane, chunk, tile, y, entry);
#pragma unroll
        for (int i = 0; i < kCount; i++) {
          if (unsigned(entry - i) < filled) visit(i, place - i * rows);
        }
      }
    }
  }
};

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Each window's offset and slope, for each side.
struct Terms {
  double2* sides[2];
};

// The memory of each side's trails. The windows' are used up before the pixels' are written.
struct PartialSums {
  double* sides[2];
};

struct Backward {
  Planes p;
  Trails windows, pixels;
  PartialSums sums;
  Terms terms;
};

inline Shape over_tiles(const Tiling& t, unsigned planes, size_t more_bytes) {
  return {dim3(t.across * t.down, t.chunks, planes), kThreads, t.shared_bytes() + more_bytes};
}

// The shared memory that differentiate_pixels needs beside its tile.
size_t holder_bytes(const pcops_context* ctx, const pcops_xcorrvol_args& a);

// These work on the prepared `planes`. The first finds the terms, the second the gradients.
pcops_status differentiate_windows(pcops_context* ctx, const pcops_xcorrvol_args& a,
                                   const Backward& b, unsigned planes);
pcops_status differentiate_pixels(pcops_context* ctx, const pcops_xcorrvol_args& a,
                                  const Backward& b, unsigned planes);

}  // namespace pcops::xcorr
