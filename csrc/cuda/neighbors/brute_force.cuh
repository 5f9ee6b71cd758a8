// Measures a block's queries against a cloud, in any number of dimensions. A warp holds the sums of
// kQueries queries to a tile of points in registers, while the block stages both through shared
// memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/neighbors/geometry.cuh"
#include "cuda/neighbors/top_k.cuh"

namespace pcops::brute_force {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kQueries = kBlockQueries / kWarps;
constexpr int kPerLane = 4, kTile = 32 * kPerLane;
constexpr int kPacks = 8;  // of 16 bytes, in the slice of a row that is staged at once

template <typename T>
constexpr int kPackSize = 16 / sizeof(T);

// The spare pack spreads a column over all banks.
template <typename T>
using Slice = Pack<T>[kPacks + 1];

// Starts copying kWidth units of kUnit elements from each row. What lies past the cloud's rows or
// axes is 0, which leaves a sum as it is.
template <int kRows, int kUnit, int kWidth, typename T>
__device__ void stage_by(const Cloud<T>& cloud, int64_t first_row, int64_t first_axis,
                         Slice<T>* to) {
  constexpr int kStep = kThreads / kWidth;
  const int column = threadIdx.x % kWidth * kUnit, top = threadIdx.x / kWidth;
  const int rows = first_axis + column < cloud.dim ? static_cast<int>(cloud.length - first_row) : 0;
  // In three dimensions, the sum starts with y.
  const int axis = kWidth == 4 && cloud.dim == 3 && column < 2 ? 1 - column : column;
  const T* from = cloud.data + (first_row + top) * cloud.dim + first_axis + axis;
#pragma unroll 8
  for (int row = top; row < kRows + top; row += kStep, from += int64_t{kStep} * cloud.dim) {
    auto* unit = reinterpret_cast<Pack<T, kUnit>*>(to[row]) + column / kUnit;
    if (row < rows) {
      __pipeline_memcpy_async(unit, from, sizeof *unit);
    } else {
      *unit = {};
    }
  }
}

template <int kRows, typename T>
__device__ void stage(const Cloud<T>& cloud, int64_t first_row, int64_t first_axis, Slice<T>* to) {
  if (cloud.dim < 4) {
    stage_by<kRows, 1, 4>(cloud, first_row, first_axis, to);
  } else if (cloud.dim % kPackSize<T> == 0 && aligned(cloud.data, 16)) {
    stage_by<kRows, kPackSize<T>, kPacks>(cloud, first_row, first_axis, to);
  } else {
    stage_by<kRows, 1, kPacks * kPackSize<T>>(cloud, first_row, first_axis, to);
  }
}

template <typename T>
__device__ void accumulate(const Slice<T>* queries, const Slice<T>* points, int packs,
                           T (&sums)[kQueries][kPerLane]) {
#pragma unroll 1
  for (int pack = 0; pack < packs; pack++) {
    Pack<T> mine[kPerLane];
#pragma unroll
    for (int p = 0; p < kPerLane; p++) mine[p] = points[32 * p + lane_index()][pack];
#pragma unroll
    for (int q = 0; q < kQueries; q++) {
      const Pack<T> query = queries[q][pack];
#pragma unroll
      for (int d = 0; d < kPackSize<T>; d++) {
#pragma unroll
        for (int p = 0; p < kPerLane; p++) {
          const T step = query.at[d] - mine[p].at[d];
          sums[q][p] = fma(step, step, sums[q][p]);
        }
      }
    }
  }
}

// Looks at every `step`-th coordinate of a row, from `first` on.
template <typename T>
__device__ bool usable(const Cloud<T>& cloud, int64_t row, int first, int step) {
  bool finite = row < cloud.length;
#pragma unroll 1
  for (int64_t d = first; finite && d < cloud.dim; d += step) {
    finite = isfinite(cloud.data[row * cloud.dim + d]);
  }
  return finite;
}

// A bit for each of this warp's queries that is usable, the block's first being `first`.
template <typename T>
__device__ unsigned usable_queries(const Cloud<T>& queries, int64_t first) {
  unsigned live = 0;
#pragma unroll 1
  for (int q = 0; q < kQueries; q++) {
    const int64_t row = first + warp_index() * kQueries + q;
    live |= __all_sync(kFullWarp, usable(queries, row, lane_index(), 32)) << q;
  }
  return live;
}

// Point `i` at the distance `d`, as the search ranks it, or no_entry if it does not count.
template <typename T>
__device__ Neighbor<T> rank(const pcops_search_args& args, Ball<T> ball, const Cloud<T>& points,
                            int64_t i, T d) {
  // An infinite sum comes from an infinite coordinate, or else from overflow.
  const bool counts =
      i < points.length &&
      (args.is_ball ? ball.holds(d) : d < INFINITY || (d == INFINITY && usable(points, i, 0, 1)));
  return counts ? Neighbor<T>{static_cast<int>(i), args.is_ball ? 0 : d} : no_entry<Neighbor<T>>();
}

// For a whole block. Takes the tiles that start at `begin`, `begin + step` and so on below `end`,
// and calls `visit(q, start, distances)` for each query of the warp that has its bit in `live`. A
// lane's distance p is that of point start + 32 p + lane.
template <typename T, typename Visit>
__device__ void sweep(const Cloud<T>& queries, int64_t first, unsigned live, const Cloud<T>& points,
                      int64_t begin, int64_t end, int64_t step, Visit visit) {
  __shared__ Slice<T> query_slices[kBlockQueries], point_slices[kTile];
  const Slice<T>* own = query_slices + warp_index() * kQueries;
  for (int64_t start = begin; start < end; start += step) {
    T sums[kQueries][kPerLane] = {};
    for (int64_t axis = 0; axis < points.dim; axis += kPacks * kPackSize<T>) {
      __syncthreads();
      stage<kBlockQueries>(queries, first, axis, query_slices);
      stage<kTile>(points, start, axis, point_slices);
      __pipeline_commit();
      __pipeline_wait_prior(0);
      __syncthreads();
      const auto packs = pcops_min(pcops_ceil_div(points.dim - axis, kPackSize<T>), kPacks);
      if (live != 0) accumulate<T>(own, point_slices, static_cast<int>(packs), sums);
    }
    // The copy is indexed at run time, so that `visit` is compiled once.
    Pack<T, kPerLane> distances[kQueries];
#pragma unroll
    for (int i = 0; i < kQueries * kPerLane; i++) {
      distances[i / kPerLane].at[i % kPerLane] = sums[i / kPerLane][i % kPerLane];
    }
#pragma unroll 1
    for (int q = 0; q < kQueries; q++) {
      if (live >> q & 1) visit(q, start, distances[q]);
    }
  }
}

}  // namespace pcops::brute_force
