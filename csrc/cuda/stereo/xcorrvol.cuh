// What the correlation volume's kernels share: the prepared images, and window sums over a tile.
//
// A tile is summed in two stages with a transpose through shared memory between them. In each, a
// thread sums a run of windows while the lanes of its warp lie across the run, so every access is
// coalesced. The prepared arrays are stored in strips as broad as a warp, which makes the distance
// between the terms of a run a constant: their loads need no address arithmetic.
//
// The loops over disparities sum in a wide type W: double, or FloatPair where doubles are slow.
#pragma once

#include "common/stereo/xcorrvol.h"
#include "cuda/stereo/float_pair.cuh"
#include "cuda/stereo/window_sums.cuh"

namespace pcops::xcorr {

constexpr int kThreads = 256;
constexpr int kBreadth = 32;              // a tile's size along the runs of the first stage
constexpr int kMaxLength = 64;            // and across them
constexpr int kTilePitch = kBreadth + 1;  // odd, so that both stages avoid bank conflicts

constexpr int kStrip = 32;

// base + i * pitch, with one multiplication.
template <typename T>
__device__ __forceinline__ T* strided(T* base, int i, int pitch) {
  T* address;
  asm("mad.wide.s32 %0, %1, %2, %3;"
      : "=l"(address)
      : "r"(i), "r"(pitch * int{sizeof(T)}), "l"(base));
  return address;
}

// A group of one image's planes. Each array has `rows` by `columns` elements a plane.
struct Side {
  double* pixels;  // in strips of rows
  // In strips of columns. `level` is block * mean, so that two of them give n * mean0 * mean1.
  double* level;
  // Of the type that the images compute in, and 0 beyond the last row and column. It is negated
  // for a faint window: one that varies so little that cancellation may matter.
  void* norm;
  int margin, columns;
};

struct Planes {
  Side sides[2];
  int height, width, disps, block;
  int rows;
  int64_t channels, first;  // `first` counts the planes before this group
  bool in_pairs;            // whether W is FloatPair, in the prepared arrays and the trails too

  __device__ double stored(double x) const { return in_pairs ? as_pair_bits(x) : x; }
  __device__ double value(double bits) const { return in_pairs ? from_pair_bits(bits) : bits; }
  // Pairs are seven bits short of doubles. This keeps their error below a float's rounding.
  __device__ float trusted_fraction(bool wide) const {
    return in_pairs ? 0x1p-24F : xcorr_trusted_fraction(wide);
  }

  // Where window (y, x) and padded pixel (y, x) lie in side `s`; x is negative in the margin.
  __device__ int64_t window(int s, int64_t plane, int y, int x) const {
    const unsigned u = sides[s].margin + x;
    return (plane * sides[s].columns + u / kStrip * kStrip) * rows + int(y * kStrip + u % kStrip);
  }
  __device__ double* pixel(int s, int64_t plane, unsigned y, int x) const {
    const int within = (sides[s].margin + x) * kStrip + y % kStrip;
    return sides[s].pixels + (plane * rows + y / kStrip * kStrip) * sides[s].columns + within;
  }
  template <typename R>
  __device__ R* norms(int s) const {
    return static_cast<R*>(sides[s].norm);
  }
  __device__ int64_t voxel(int64_t image, int d, int y, int x) const {
    return ((image * disps + d) * height + y) * width + x;
  }
};

// The narrowest type that holds a prepared pixel.
template <typename W>
using Pixel = std::conditional_t<std::is_same_v<W, double>, double, float>;

// Calls `function` with a value of the images' type, and one of W.
template <typename Function>
pcops_status with_types(pcops_context* ctx, pcops_dtype dtype, const Planes& p, Function function) {
  return with_floating(ctx, dtype, [&](auto element) {
    if constexpr (sizeof(element) < 8) {
      if (p.in_pairs) return function(element, FloatPair{});
    }
    return function(element, double{});
  });
}

pcops_status plan_planes(pcops_context* ctx, const pcops_xcorrvol_args& a, Planes& p);
pcops_status allocate_planes(pcops_context* ctx, Planes& p, int64_t count, pcops_dtype dtype);
// Pads and measures `count` planes from `p.first` on.
pcops_status prepare_planes(pcops_context* ctx, const pcops_xcorrvol_args& a, const Planes& p,
                            int64_t count);

// How a launch is cut up. blockIdx.x counts tiles, y runs of disparities, and z images or planes.
struct Tiling {
  int length, span;  // span = length + block - 1 lines go into the first stage
  int fields;        // disparities that shared memory holds at once
  int across, down;  // tiles
  int chunk, chunks;

  __host__ __device__ int field_size() const { return span * kTilePitch; }
  size_t shared_bytes() const { return sizeof(double) * fields * field_size(); }
};

// The longest tile whose first stage takes one pass, with as many fields as fit. Shared memory also
// holds `reserved` bytes, and `per_field` more for each field.
Tiling plan_tiles(const pcops_context* ctx, int block, int max_fields, size_t reserved,
                  size_t per_field = 0);
// Splits the disparities into enough runs to give each multiprocessor about `blocks` blocks.
void split_disparities(const pcops_context* ctx, Tiling& t, int disps, int64_t count, int blocks);

// The first stage. `terms_at(line, first)` gives the `add` of sum_run for the run that starts at
// `first` on that line.
template <int kFields, int kBatch = 4, typename W, typename TermsAt>
__device__ __forceinline__ void fill_tile(W* tile, const Tiling& t, int block, TermsAt terms_at) {
  const int first = threadIdx.x / kMaxLength * kRun;
  __syncthreads();
#pragma unroll 1
  for (int line = threadIdx.x % kMaxLength; line < t.span; line += kMaxLength) {
    W sums[kRun][kFields];
    sum_run<kBatch>(sums, block, terms_at(line, first));
#pragma unroll
    for (int f = 0; f < kFields; f++) {
      if (f >= t.fields) break;
#pragma unroll
      for (int i = 0; i < kRun; i++)
        tile[f * t.field_size() + line * kTilePitch + first + i] = sums[i][f];
    }
  }
  __syncthreads();
}

// In the second stage, a thread has the run that starts at this line, at its lane.
__device__ inline int run_start() { return warp_index() * kRun; }

template <typename W>
__device__ __forceinline__ void read_tile(W (&sums)[kRun], const W* field, int block) {
  sum_run(sums, block, field + run_start() * kTilePitch + lane_index(), kTilePitch);
}

// Fills a tile at (y, x) with the products of the two images, from disparity `d` on.
template <int kFields, int kBatch = 4, typename W>
__device__ __forceinline__ void fill_products(W* tile, const Tiling& t, const Planes& p,
                                              int64_t plane, int y, int x, int d) {
  fill_tile<kFields, kBatch>(tile, t, p.block, [&](int line, int first) {
    const int row = min(y + line, p.rows - 1);
    const double* left = p.pixel(0, plane, row, x + first);
    const double* right = p.pixel(1, plane, row, x + first - d);
    return [left, right](Term j, W* sums) {
      const auto own = load_as<Pixel<W>>(left + j * kStrip);
#pragma unroll
      for (int f = 0; f < kFields; f++)
        sums[f] = multiply_add(own, load_as<Pixel<W>>(right + (j - f) * kStrip), sums[f]);
    };
  });
}

__device__ inline double reciprocal(double x) { return 1 / x; }
__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename R>
__device__ __forceinline__ R over_norms(R numerator, R norms) {
  const R quotient = numerator * reciprocal(norms + R(XCORR_EPS));
  return norms == 0 ? 0 : quotient;
}

// The levels and norms of a run of windows, down a column.
template <typename R, typename W>
struct Windows {
  W level[kRun];
  R norm[kRun];

  __device__ __forceinline__ Windows(const Planes& p, int s, int64_t plane, int y, int x) {
    const int64_t at = p.window(s, plane, y, x);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      level[i] = load_as<W>(p.sides[s].level + at + i * kStrip);
      norm[i] = __ldg(p.norms<R>(s) + at + i * kStrip);
    }
  }

  __device__ __forceinline__ bool any_faint() const {
    int signs = 0;
#pragma unroll
    for (int i = 0; i < kRun; i++) signs |= __float_as_int(static_cast<float>(norm[i]));
    return signs < 0;
  }
};

// `dot` again for the pair at (y, x), if cancellation may have spoilt it.
template <typename R>
__device__ __forceinline__ R trusted_dot(R dot, const Planes& p, int64_t plane, int y, int x,
                                         int d) {
  const int64_t l = p.window(0, plane, y, x), r = p.window(1, plane, y, x - d);
  const double left = p.value(p.sides[0].level[l]), right = p.value(p.sides[1].level[r]);
  const R norms = fabs(p.norms<R>(0)[l] * p.norms<R>(1)[r]);
  if (!(norms > 0 && norms + XCORR_EPS < fabs(left * right) * p.trusted_fraction(sizeof(R) == 8)))
    return dot;
  const double means[2] = {left / p.block, right / p.block};
  double sum = 0;
#pragma unroll 1
  for (int v = y; v < y + p.block; v++) {
    const double *a = p.pixel(0, plane, v, x), *b = p.pixel(1, plane, v, x - d);
#pragma unroll 1
    for (int i = 0; i < p.block; i++)
      sum += (p.value(a[i * kStrip]) - means[0]) * (p.value(b[i * kStrip]) - means[1]);
  }
  return sum;
}

// The centred sums of products of the run at (y, x), from a field of fill_products and the
// products of the pairs' levels.
template <typename R, typename W>
__device__ __forceinline__ void centre(R (&dots)[kRun], const W* field, const Planes& p,
                                       const W (&levels)[kRun], bool faint, int64_t plane, int y,
                                       int x, int d) {
  W sums[kRun];
  read_tile(sums, field, p.block);
#pragma unroll
  for (int i = 0; i < kRun; i++) dots[i] = static_cast<R>(sums[i] - levels[i]);
  if (!faint) return;
  // The run rotates, so that it is indexed by constants only and stays in registers.
#pragma unroll 1
  for (int turn = 0; turn < kRun; turn++) {
    const R dot = trusted_dot(dots[0], p, plane, y + turn, x, d);
#pragma unroll
    for (int i = 1; i < kRun; i++) dots[i - 1] = dots[i];
    dots[kRun - 1] = dot;
  }
}

}  // namespace pcops::xcorr
