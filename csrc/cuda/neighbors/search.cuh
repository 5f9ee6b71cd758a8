// What kNN and ball query share: the indexes that a call builds, and the kernel with a warp to a
// query.
#pragma once

#include "cuda/neighbors/choose.cuh"
#include "cuda/neighbors/index.cuh"
#include "cuda/neighbors/top_k.cuh"

namespace pcops {

constexpr int kSearchWarps = 4, kSearchThreads = 32 * kSearchWarps;

template <typename T>
struct SearchPlan {
  SpatialIndex<T> index;    // without sites if the points are to be read in order
  SpatialIndex<T> queries;  // with sites if the queries are to be taken along the curve
  int k;                    // no more than a cloud holds
  pcops_fault_flag fault;

  __device__ Site<T> query_at(const pcops_cloud_pairs& pairs, int64_t b, unsigned place) const {
    return queries.sites ? queries.sites_of(b)[place]
                         : Cloud<T>(pairs.query, b, pairs.dim, fault)[place];
  }
};

// Builds the indexes that `method` needs, and with `sort_queries` that of the queries in any case.
template <typename T>
pcops_status plan_search(pcops_context* ctx, const pcops_cloud_pairs& pairs, int64_t k,
                         Method method, bool sort_queries, SearchPlan<T>* plan) {
  // A warp's scattered reads cost little until a cloud outgrows the L2 cache.
  constexpr int64_t kCached = 1 << 20;
  *plan = {};
  plan->k = static_cast<int>(pcops_clamp(pairs.points.size, 1, k));
  plan->fault = ctx->fault;
  if (!method.indexed) return PCOPS_OK;
  sort_queries = sort_queries || method.packets || pcops_is_self_search(&pairs) ||
                 pcops_min(pairs.points.size, pairs.query.size) > kCached;
  return build_indexes(ctx, pairs, &plan->index, sort_queries ? &plan->queries : nullptr);
}

// `Search::answer(args, plan, b, row, query, selector)` finds and writes one query's result.
template <typename T, typename Selector, typename Search, typename Args>
__global__ void __launch_bounds__(kSearchThreads, sizeof(T) == 4 ? (kIsPool<Selector> ? 8 : 10) : 6)
    search_by_warp(Args args, SearchPlan<T> plan, PoolStorage storage, unsigned first) {
  const unsigned m = args.pairs.query.size, warp = warp_index();
  const unsigned task = first + blockIdx.x * kSearchWarps + warp, b = task / m;
  if (b >= args.pairs.batch) return;
  const Site<T> query = plan.query_at(args.pairs, b, task % m);
  Search::answer(args, plan, b, cloud_first_row(&args.pairs.query, b) + query.index, query,
                 Selector(plan.k, storage, pool_slot(storage, warp, kSearchWarps)));
}

template <typename Search, typename Selector, typename T, typename Args>
pcops_status launch_by_warp(pcops_context* ctx, const Args& args, const SearchPlan<T>& plan) {
  const int64_t rows = args.pairs.batch * args.pairs.query.size;
  Shape shape = {blocks_for(rows, kSearchWarps), kSearchThreads};
  PoolStorage storage;
  PCOPS_TRY(plan_storage<Selector>(ctx, plan.k, kSearchWarps, &shape, &storage));
  for (int64_t first = 0; first < rows; first += int64_t{shape.grid.x} * kSearchWarps) {
    PCOPS_TRY(launch(ctx, search_by_warp<T, Selector, Search, Args>, shape, args, plan, storage,
                     static_cast<unsigned>(first)));
  }
  return PCOPS_OK;
}

// How soon a search around `p` should enter a box. A small multiple of the distance to the far
// corner is added, which favours the smaller of two boxes that are about as near.
template <typename T>
__device__ unsigned priority_from(Site<T> p, Box<T> box) {
  constexpr T kFarWeight = 1e-4;
  const T far =
      squared_norm(fmin(box.low.x - p.x, p.x - box.high.x), fmin(box.low.y - p.y, p.y - box.high.y),
                   fmin(box.low.z - p.z, p.z - box.high.z));
  return __float_as_uint(static_cast<float>(dist2_between(p, box) + kFarWeight * far));
}

// A ball holds what lies from `inner` to `outer`, and also what is no further than `core`.
template <typename T>
struct Ball {
  T inner, outer, core;  // squared

  explicit __device__ Ball(const pcops_ball_query_args& args)
      : inner(static_cast<T>(args.min_radius) * static_cast<T>(args.min_radius)),
        outer(static_cast<T>(args.radius) * static_cast<T>(args.radius)),
        core(args.keep_coincident ? 0 : -1) {}

  __device__ bool holds(T dist2) const {
    return (inner <= dist2 && dist2 < outer) || dist2 <= core;
  }

  // Boxes are entered by their lowest index.
  __device__ Prospect<int> assess(T dist2, Box<T> box) const {
    return {dist2 <= outer ? box.low.index : PCOPS_NO_POINT, static_cast<unsigned>(box.low.index)};
  }
};

// The float32 kernels that give each query a thread, for k up to the limits in choose.cuh.
pcops_status launch_by_packet(pcops_context* ctx, const pcops_knn_args& args,
                              const SearchPlan<float>& plan);
pcops_status launch_by_packet(pcops_context* ctx, const pcops_ball_query_args& args,
                              const SearchPlan<float>& plan);

}  // namespace pcops
