// What the correlation volume's kernels share: the prepared images, and window sums over a tile.
//
// A tile is summed in two stages with a transpose through shared memory between them. In each, a
// thread sums a run of windows while the lanes of its warp lie across the run, so every access is
// coalesced. That is why the padded images are stored column by column.
#pragma once

#include "common/xcorrvol.h"
#include "cuda/window_sums.cuh"

namespace pcops::xcorr {

constexpr int kThreads = 256;
constexpr int kBreadth = 32;              // a tile's size along the runs of the first stage
constexpr int kMaxLength = 64;            // and across them
constexpr int kTilePitch = kBreadth + 1;  // odd, so that both stages avoid bank conflicts

// base + i * pitch in one instruction. Left to itself, the compiler takes three or four, or keeps
// every such offset in a pair of registers.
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
  double* pixels;  // column by column
  double* mean;
  void* norm;  // of the type that the images compute in; 0 beyond the last row and column
  int margin, columns;
};

struct Planes {
  Side sides[2];
  int height, width, disps, block;
  int rows;
  int64_t channels, first;  // `first` counts the planes before this group

  // Where window (y, x) and padded pixel (y, x) lie in side `s`; x is negative in the margin.
  __device__ int64_t window(int s, int64_t plane, int y, int x) const {
    return (plane * rows + y) * sides[s].columns + sides[s].margin + x;
  }
  __device__ const double* pixel(int s, int64_t plane, int y, int x) const {
    return sides[s].pixels + (plane * sides[s].columns + sides[s].margin + x) * rows + y;
  }
  __device__ int64_t voxel(int64_t image, int d, int y, int x) const {
    return ((image * disps + d) * height + y) * width + x;
  }
};

Planes plan_planes(const pcops_xcorrvol_args& a);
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

// The longest tile whose first stage takes one pass, with as many fields as fit beside `reserved`.
Tiling plan_tiles(const pcops_context* ctx, int block, int max_fields, size_t reserved);
// Splits the disparities into enough runs to give each multiprocessor about `blocks` blocks.
void split_disparities(const pcops_context* ctx, Tiling& t, int disps, int64_t count, int blocks);

// The first stage. `terms_at(line, first)` gives the `add` of sum_run for the run that starts at
// `first` on that line.
template <int kFields, typename TermsAt>
__device__ __forceinline__ void fill_tile(double* tile, const Tiling& t, int block,
                                          TermsAt terms_at) {
  const int first = threadIdx.x / kMaxLength * kRun;
  __syncthreads();
#pragma unroll 1
  for (int line = threadIdx.x % kMaxLength; line < t.span; line += kMaxLength) {
    double sums[kRun][kFields];
    sum_run(sums, block, terms_at(line, first));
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
__device__ inline int run_start() { return threadIdx.x / 32 * kRun; }
__device__ inline int lane() { return threadIdx.x % 32; }

__device__ __forceinline__ void read_tile(double (&sums)[kRun], const double* field, int block) {
  sum_run(sums, block, field + run_start() * kTilePitch + lane(), kTilePitch);
}

// Fills a tile at (y, x) with the products of the two images, from disparity `d` on.
template <int kFields>
__device__ __forceinline__ void fill_products(double* tile, const Tiling& t, const Planes& p,
                                              int64_t plane, int y, int x, int d) {
  fill_tile<kFields>(tile, t, p.block, [&](int line, int first) {
    const int row = min(y + line, p.rows - 1);
    const double* left = p.pixel(0, plane, row, x + first);
    const double* right = p.pixel(1, plane, row, x + first - d);
    return [left, right, pitch = p.rows](int j, double* sums) {
      const double own = __ldg(strided(left, j, pitch));
#pragma unroll
      for (int f = 0; f < kFields; f++)
        sums[f] = fma(own, __ldg(strided(right, j - f, pitch)), sums[f]);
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

// The means and norms of a run of windows, down a column.
template <typename R>
struct Windows {
  double mean[kRun];
  R norm[kRun];

  __device__ __forceinline__ void load(const Planes& p, int s, int64_t plane, int y, int x) {
    const Side& side = p.sides[s];
    const double* means = side.mean + p.window(s, plane, y, x);
    const R* norms = static_cast<const R*>(side.norm) + p.window(s, plane, y, x);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      mean[i] = __ldg(strided(means, i, side.columns));
      norm[i] = __ldg(strided(norms, i, side.columns));
    }
  }
};

// The correlations of the run at (y, x), from a field of fill_products.
template <typename R>
__device__ __forceinline__ void correlate(R (&scores)[kRun], const double* field, const Planes& p,
                                          const Windows<R>& left, const Windows<R>& right,
                                          int64_t plane, int y, int x, int d) {
  double sums[kRun];
  read_tile(sums, field, p.block);
  const double count = p.block * p.block;
  unsigned doubtful = 0;
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    const double level = left.mean[i] * right.mean[i] * count;
    const R norms = left.norm[i] * right.norm[i];
    scores[i] = over_norms(static_cast<R>(sums[i] - level), norms);
    const R trusted = fabs(static_cast<R>(level)) * xcorr_trusted_share(sizeof(R) == 8);
    if (norms + R(XCORR_EPS) < trusted && norms > 0) doubtful |= 1U << i;
  }
  for (; doubtful != 0; doubtful &= doubtful - 1) {
    const int at = __ffs(doubtful) - 1;
    const int64_t l = p.window(0, plane, y + at, x), r = p.window(1, plane, y + at, x - d);
    const double dot =
        centred_dot(p.pixel(0, plane, y + at, x), p.rows, p.sides[0].mean[l],
                    p.pixel(1, plane, y + at, x - d), p.rows, p.sides[1].mean[r], p.block);
    const R norms =
        static_cast<const R*>(p.sides[0].norm)[l] * static_cast<const R*>(p.sides[1].norm)[r];
#pragma unroll
    for (int i = 0; i < kRun; i++)
      scores[i] = i == at ? over_norms(static_cast<R>(dot), norms) : scores[i];
  }
}

}  // namespace pcops::xcorr
