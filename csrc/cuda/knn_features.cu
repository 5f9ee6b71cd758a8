// kNN in more than three dimensions, by brute force. A warp holds the sums of kQueries queries to
// a tile of points in registers, while the block stages both through shared memory.
#include "cuda/spatial_index.cuh"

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

// What lies past the cloud's rows or axes is 0, which leaves a sum as it is.
template <int kRows, typename T>
__device__ void stage(const Cloud<T>& cloud, int64_t first_row, int64_t first_axis, Slice<T>* to) {
  constexpr int kWidth = kPacks * kPackSize<T>, kStep = kThreads / kWidth;
  const int column = threadIdx.x % kWidth, top = threadIdx.x / kWidth;
  const int rows = first_axis + column < cloud.dim ? static_cast<int>(cloud.length - first_row) : 0;
  const T* from = cloud.data + (first_row + top) * cloud.dim + first_axis + column;
#pragma unroll
  for (int i = 0; i < kRows; i += kStep) {
    to[top + i][column / kPackSize<T>].at[column % kPackSize<T>] =
        top + i < rows ? from[int64_t{i} * cloud.dim] : 0;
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
__device__ void offer_tile(const Cloud<T>& points, int64_t start, const T* distances,
                           Selector& kept) {
  Selector best = kept;
#pragma unroll 1
  for (int p = 0; p < kPerLane; p++) {
    const int64_t i = start + 32 * p + lane_index();
    const T d = distances[p];
    // An infinite sum comes from an infinite coordinate, or else from overflow.
    const bool counts = i < points.length && (!isinf(d) || usable(points, i, 0, 1));
    best.offer(counts ? Neighbor<T>{static_cast<int>(i), d} : no_entry<Neighbor<T>>());
  }
  kept = best;
}

template <typename T, typename Selector>
__global__ void __launch_bounds__(kThreads)
    knn_features(pcops_knn_args args, int k, PoolStorage storage, pcops_fault_flag fault) {
  __shared__ Slice<T> query_slices[kBlockQueries], point_slices[kTile];
  const int64_t m = args.pairs.query.size, dim = args.pairs.dim;
  const int64_t groups = pcops_ceil_div(m, kBlockQueries);
  const int own = static_cast<int>(threadIdx.x / 32) * kQueries;
  for (int64_t task = blockIdx.x; task < args.pairs.batch * groups; task += gridDim.x) {
    const int64_t b = task / groups, first = task % groups * kBlockQueries;
    const Cloud<T> queries(args.pairs.query, b, dim, fault),
        points(args.pairs.points, b, dim, fault);
    Selector best[kQueries];
    unsigned live = 0;
#pragma unroll 1
    for (int q = 0; q < kQueries; q++) {
      best[q] = Selector(k, storage, pool_slot(storage, own + q, kBlockQueries));
      live |= __all_sync(kFullWarp, usable(queries, first + own + q, lane_index(), 32)) << q;
    }
    for (int64_t start = 0; first < queries.length && start < points.length; start += kTile) {
      T sums[kQueries][kPerLane] = {};
      for (int64_t axis = 0; axis < dim; axis += kPacks * kPackSize<T>) {
        __syncthreads();
        stage<kBlockQueries>(queries, first, axis, query_slices);
        stage<kTile>(points, start, axis, point_slices);
        __syncthreads();
        const int packs =
            static_cast<int>(pcops_min(pcops_ceil_div(dim - axis, kPackSize<T>), kPacks));
        if (live != 0) accumulate<T>(query_slices + own, point_slices, packs, sums);
      }
      // The copy is indexed at run time, so that selection is compiled once.
      T distances[kQueries][kPerLane];
#pragma unroll
      for (int i = 0; i < kQueries * kPerLane; i++) {
        distances[i / kPerLane][i % kPerLane] = sums[i / kPerLane][i % kPerLane];
      }
#pragma unroll 1
      for (int q = 0; q < kQueries; q++) {
        if (live >> q & 1) offer_tile(points, start, distances[q], best[q]);
      }
    }
#pragma unroll 1
    for (int q = 0; q < kQueries && first + own + q < m; q++) {
      best[q].finish();
      write_neighbors(best[q], args, b * m + first + own + q);
    }
    __syncwarp();
  }
}

template <typename T, typename Selector>
pcops_status search(pcops_context* ctx, const pcops_knn_args& args, int k) {
  const int64_t groups = args.pairs.batch * pcops_ceil_div(args.pairs.query.size, kBlockQueries);
  Shape shape = {blocks_for(groups, 1), kThreads};
  PoolStorage storage;
  PCOPS_TRY(plan_storage<Selector>(ctx, k, kBlockQueries, &shape, &storage));
  return launch(ctx, knn_features<T, Selector>, shape, args, k, storage, ctx->fault);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_knn_features_cuda(pcops_context* ctx, const pcops_knn_args* args) {
  using namespace pcops;
  const int k = static_cast<int>(pcops_clamp(args->pairs.points.size, 1, args->k));
  return with_real(ctx, args->pairs.dtype, [&](auto type) {
    using T = decltype(type);
    return k <= 32 ? search<T, WarpList<Neighbor<T>>>(ctx, *args, k)
                   : search<T, WarpPool<Neighbor<T>>>(ctx, *args, k);
  });
}
