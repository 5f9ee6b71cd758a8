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
    return queries.sites ? queries.tree(b).sites[place]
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

// A float32 kernel is also compiled for padded clouds alone. Their trees' shape is then a constant
// of the launch, which frees registers and is worth some 5%.
template <bool kPadded, typename T>
__device__ void assume_layout(pcops_cloud_pairs& pairs, SearchPlan<T>& plan) {
  if constexpr (kPadded) {
    pairs.query.ptr.data = pairs.points.ptr.data = nullptr;
    plan.index.clouds.ptr.data = plan.queries.clouds.ptr.data = nullptr;
  }
}

// `Search::answer(args, plan, b, row, query, selector)` finds and writes one query's result.
template <typename T, typename Selector, typename Search, typename Args, bool kPadded>
__global__ void __launch_bounds__(
    kSearchThreads, sizeof(T) == 4 ? (kIsPool<Selector> || !kCompilingForAmpere ? 8 : 10) : 6)
    search_by_warp(Args args, SearchPlan<T> plan, unsigned rows) {
  assume_layout<kPadded>(args.pairs, plan);
  const pcops_cloud_pairs& pairs = args.pairs;
  const unsigned task = blockIdx.x * (blockDim.x / 32) + warp_index();
  if (task >= rows) return;
  const auto b = static_cast<unsigned>(cloud_of_row(&pairs.query, pairs.batch, task));
  const auto first = static_cast<unsigned>(cloud_first_row(&pairs.query, b));
  const Site<T> query = plan.query_at(pairs, b, task - first);
  Search::answer(args, plan, b, first + query.index, query, Selector(plan.k, warp_index()));
}

template <typename Search, typename Selector, typename T, typename Args>
pcops_status launch_by_warp(pcops_context* ctx, const Args& args, const SearchPlan<T>& plan) {
  const int64_t rows = clouds_rows(&args.pairs.query, args.pairs.batch);
  const size_t bytes = selector_bytes<Selector>(plan.k);
  const unsigned warps =
      kSearchWarps * bytes <= block_pool_bytes(device_info(ctx)) ? kSearchWarps : 1;
  const auto kernel = clouds_are_packed(&args.pairs.query)
                          ? search_by_warp<T, Selector, Search, Args, false>
                          : search_by_warp<T, Selector, Search, Args, sizeof(T) == 4>;
  return launch(ctx, kernel, {blocks_for(rows, warps), 32 * warps, warps * bytes}, args, plan,
                static_cast<unsigned>(rows));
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

// Boxes are entered by their lowest index.
template <typename T>
__device__ Prospect<int> assess_for_ball(Ball<T> ball, T dist2, Box<T> box) {
  return {dist2 <= ball.outer ? box.low.index : PCOPS_NO_POINT,
          static_cast<unsigned>(box.low.index)};
}

// The float32 kernels that give each query a thread, for k up to the limits in choose.cuh.
pcops_status launch_by_packet(pcops_context* ctx, const pcops_knn_args& args,
                              const SearchPlan<float>& plan);
pcops_status launch_by_packet(pcops_context* ctx, const pcops_ball_query_args& args,
                              const SearchPlan<float>& plan);

}  // namespace pcops
