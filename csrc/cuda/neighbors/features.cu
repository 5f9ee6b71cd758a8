// kNN in more than three dimensions, by brute force. A warp holds the sums of kQueries queries to
// a tile of points in registers, while the block stages both through shared memory.
#include <cuda_pipeline_primitives.h>

#include "common/neighbors/kernels.h"
#include "cuda/neighbors/geometry.cuh"
#include "cuda/neighbors/top_k.cuh"

namespace pcops {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kQueries = 8, kBlockQueries = kWarps * kQueries;
constexpr int kPerLane = 4, kTile = 32 * kPerLane;
constexpr int kPacks = 8;  // of 16 bytes, in the slice of a row that is staged at once

template <typename T>
constexpr int kPackSize = 16 / sizeof(T);

// The spare pack spreads a column over all banks.
template <typename T>
using Slice = Pack<T>[kPacks + 1];

// Starts copying, kUnit elements at a time. What lies past the cloud's rows or axes is 0, which
// leaves a sum as it is.
template <int kRows, int kUnit, typename T>
__device__ void stage_by(const Cloud<T>& cloud, int64_t first_row, int64_t first_axis,
                         Slice<T>* to) {
  constexpr int kWidth = kPacks * kPackSize<T> / kUnit, kStep = kThreads / kWidth;
  const int column = threadIdx.x % kWidth * kUnit, top = threadIdx.x / kWidth;
  const int rows = first_axis + column < cloud.dim ? static_cast<int>(cloud.length - first_row) : 0;
  const T* from = cloud.data + (first_row + top) * cloud.dim + first_axis + column;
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
  if (cloud.dim % kPackSize<T> == 0 && aligned(cloud.data, 16)) {
    stage_by<kRows, kPackSize<T>>(cloud, first_row, first_axis, to);
  } else {
    stage_by<kRows, 1>(cloud, first_row, first_axis, to);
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

template <typename T, typename Selector>
__device__ void offer_tile(const Cloud<T>& points, int64_t start, Pack<T, kPerLane> distances,
                           Selector& kept) {
  Selector best = kept;
#pragma unroll
  for (int p = 0; p < kPerLane; p++) {
    const int64_t i = start + 32 * p + lane_index();
    const T d = distances.at[p];
    // An infinite sum comes from an infinite coordinate, or else from overflow.
    const bool counts = i < points.length && (!isinf(d) || usable(points, i, 0, 1));
    best.offer(counts ? Neighbor<T>{static_cast<int>(i), d} : no_entry<Neighbor<T>>());
  }
  kept = best;
}

// Too few queries to fill the GPU are searched in several parts of their cloud at once.
template <typename T>
struct Parts {
  int64_t count, size;
  Neighbor<T>* found;  // (rows, count, k), or null for one part
};

template <typename T, typename Selector>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 4 : 2)
    search_parts(pcops_knn_args args, int k, Parts<T> parts, PoolStorage storage,
                 pcops_fault_flag fault, int64_t first_task) {
  __shared__ Slice<T> query_slices[kBlockQueries], point_slices[kTile];
  const int64_t m = args.pairs.query.size, dim = args.pairs.dim;
  const int64_t groups = pcops_ceil_div(m, kBlockQueries), task = first_task + blockIdx.x;
  const int64_t b = task / groups / parts.count, part = task / groups % parts.count;
  if (b >= args.pairs.batch) return;
  const int64_t first = task % groups * kBlockQueries;
  const int own = warp_index() * kQueries;
  const Cloud<T> queries(args.pairs.query, b, dim, fault), points(args.pairs.points, b, dim, fault);
  Selector best[kQueries];
  unsigned live = 0;
#pragma unroll 1
  for (int q = 0; q < kQueries; q++) {
    best[q] = Selector(k, storage, pool_slot(storage, own + q, kBlockQueries));
    live |= __all_sync(kFullWarp, usable(queries, first + own + q, lane_index(), 32)) << q;
  }
  const int64_t end =
      first < queries.length ? pcops_min((part + 1) * parts.size, points.length) : 0;
  for (int64_t start = part * parts.size; start < end; start += kTile) {
    T sums[kQueries][kPerLane] = {};
    for (int64_t axis = 0; axis < dim; axis += kPacks * kPackSize<T>) {
      __syncthreads();
      stage<kBlockQueries>(queries, first, axis, query_slices);
      stage<kTile>(points, start, axis, point_slices);
      __pipeline_commit();
      __pipeline_wait_prior(0);
      __syncthreads();
      const auto packs = pcops_min(pcops_ceil_div(dim - axis, kPackSize<T>), kPacks);
      if (live != 0) accumulate<T>(query_slices + own, point_slices, static_cast<int>(packs), sums);
    }
    // The copy is indexed at run time, so that selection is compiled once.
    Pack<T, kPerLane> distances[kQueries];
#pragma unroll
    for (int i = 0; i < kQueries * kPerLane; i++) {
      distances[i / kPerLane].at[i % kPerLane] = sums[i / kPerLane][i % kPerLane];
    }
#pragma unroll 1
    for (int q = 0; q < kQueries; q++) {
      if (live >> q & 1) offer_tile(points, start, distances[q], best[q]);
    }
  }
#pragma unroll 1
  for (int q = 0; q < kQueries && first + own + q < m; q++) {
    const int64_t row = cloud_first_row(&args.pairs.query, b) + first + own + q;
    best[q].finish();
    if (!parts.found) write_neighbors(best[q], args, row);
    for (int i = lane_index(); parts.found && i < k; i += 32) {
      parts.found[(row * parts.count + part) * k + i] = best[q].at(i);
    }
  }
}

// A warp takes one query.
template <typename T, typename Selector>
__global__ void join_parts(pcops_knn_args args, int k, Parts<T> parts, PoolStorage storage) {
  const int64_t count = parts.count * k;
  const Neighbor<T>* found = parts.found + blockIdx.x * count;
  Selector best(k, storage, pool_slot(storage, 0, 1));
  for (int64_t i = lane_index(); i < count + lane_index(); i += 32) {
    best.offer(i < count ? found[i] : no_entry<Neighbor<T>>());
  }
  best.finish();
  write_neighbors(best, args, blockIdx.x);
}

template <typename T, typename Selector>
pcops_status search(pcops_context* ctx, const pcops_knn_args& args, int k) {
  const int64_t n = args.pairs.points.size, rows = args.pairs.batch * args.pairs.query.size;
  const int64_t groups = args.pairs.batch * pcops_ceil_div(args.pairs.query.size, kBlockQueries);
  const int64_t wanted = pcops_max(4 * device_info(ctx).multiprocessors / groups, 1);
  // A part that held few more than k points would only pass them on.
  Parts<T> parts{};
  parts.size = pcops_round_up(pcops_max(pcops_ceil_div(n, wanted), 8 * int64_t{k}), kTile);
  parts.count = blocks_for(n, parts.size);
  if (parts.count > 1) PCOPS_TRY_ALLOCATE(ctx, parts.found, rows * parts.count * k);

  Shape shape = {blocks_for(groups * parts.count, 1), kThreads};
  PoolStorage storage;
  PCOPS_TRY(plan_storage<Selector>(ctx, k, kBlockQueries, &shape, &storage));
  for (int64_t first = 0; first < groups * parts.count; first += shape.grid.x) {
    PCOPS_TRY(
        launch(ctx, search_parts<T, Selector>, shape, args, k, parts, storage, ctx->fault, first));
  }
  if (parts.count == 1) return PCOPS_OK;
  // The same storage serves: with several parts, one launch had a pool for every query.
  shape = {static_cast<unsigned>(rows), 32, shape.shared_bytes / kBlockQueries};
  return launch(ctx, join_parts<T, Selector>, shape, args, k, parts, storage);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_search_features_cuda(pcops_context* ctx,
                                                   const pcops_search_args* search_args) {
  using namespace pcops;
  const pcops_knn_args* args = &search_args->knn;
  pcops_note_kernel(CUDA_KNN_FEATURES);
  const int k = static_cast<int>(pcops_clamp(args->pairs.points.size, 1, args->k));
  return with_real(ctx, args->pairs.dtype, [&](auto type) {
    using T = decltype(type);
    return k <= 32 ? search<T, WarpList<Neighbor<T>>>(ctx, *args, k)
                   : search<T, WarpPool<Neighbor<T>>>(ctx, *args, k);
  });
}
