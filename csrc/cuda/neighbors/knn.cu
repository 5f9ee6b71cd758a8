// kNN in up to three dimensions, with a warp to a query.
#include "common/neighbors/kernels.h"
#include "cuda/neighbors/search.cuh"

namespace pcops {
namespace {

// One query's search, by a warp.
template <typename T, typename Selector>
struct NearestSearch {
  static constexpr bool kChangesCourse = false;

  Site<T> query;
  Selector best;

  __device__ Neighbor<T> bound() const { return best.bound; }
  __device__ Prospect<Neighbor<T>> assess(Box<T> box) const {
    return {{box.low.index, dist2_between(query, box)}, priority_from(query, box)};
  }
  __device__ bool confirm(const Box<T>&) const { return true; }
  __device__ void visit(Site<T> p) { best.offer({p.index, dist2_between(query, p)}); }

  // Reads one step ahead, to hide the latency.
  __device__ void visit_all(const Cloud<T>& points) {
    Site<T> next = points[lane_index()];
    for (int start = 0; start < points.length; start += 32) {
      const Site<T> p = next;
      next = points[start + 32 + lane_index()];
      visit(p);
    }
  }

  static __device__ void answer(const pcops_knn_args& args, const SearchPlan<T>& plan, int64_t b,
                                int64_t row, Site<T> query, Selector best) {
    NearestSearch search = {query, best};
    if (!plan.index.sites) {
      const Cloud<T> points(args.pairs.points, b, args.pairs.dim, plan.fault);
      if (!isnan(query.x)) search.visit_all(points);
    } else if (!isnan(query.x)) {
      walk(plan.index, b, search);
    }
    search.best.finish();
    write_neighbors(search.best, args, b, row);
  }
};

// A block takes one query, and its warps share the tree. Where nothing can be pruned, as at the
// centre of a sphere, a few queries would otherwise each leave a whole cloud to one warp.
template <typename T, typename Selector>
__global__ void __launch_bounds__(32 * kMostSharingWarps)
    search_by_block(pcops_knn_args args, SearchPlan<T> plan) {
  const int64_t b = cloud_of_row(&args.pairs.query, args.pairs.batch, blockIdx.x);
  const int64_t first = cloud_first_row(&args.pairs.query, b);
  const unsigned warps = blockDim.x / 32;
  NearestSearch<T, Selector> search = {plan.query_at(args.pairs, b, blockIdx.x - first),
                                       Selector(plan.k, warp_index())};
  if (!isnan(search.query.x)) walk(plan.index, b, search, warp_index(), warps);
  search.best.finish();
  // Each warp leaves its list where a pool keeps its entries.
  for (int i = lane_index(); i < plan.k; i += 32) {
    pool_entries<Neighbor<T>>(plan.k, warp_index())[i] = search.best.at(i);
  }
  __syncthreads();
  if (warp_index() > 0) return;
  for (unsigned warp = 1; warp < warps; warp++) {
    const Neighbor<T>* found = pool_entries<Neighbor<T>>(plan.k, warp);
    for (int i = lane_index(); i < plan.k + lane_index(); i += 32) {
      search.best.offer(i < plan.k ? found[i] : no_entry<Neighbor<T>>());
    }
  }
  search.best.finish();
  write_neighbors(search.best, args, b, first + search.query.index);
}

template <typename Selector, typename T>
pcops_status search_with(pcops_context* ctx, const pcops_knn_args& args,
                         const SearchPlan<T>& plan) {
  return launch_by_warp<NearestSearch<T, Selector>, Selector>(ctx, args, plan);
}

template <typename T>
pcops_status search(pcops_context* ctx, const pcops_knn_args& args, Method method,
                    const SearchPlan<T>& plan) {
  method.indexed = plan.index.sites != nullptr;
  pcops_note_kernel(method.kernel(CUDA_KNN_WARP_SCAN));
  if (method.selects) return search_by_selection(ctx, {args});
  if (const unsigned warps = sharing_warps(args, method, device_info(ctx)); warps > 1) {
    const auto rows = static_cast<unsigned>(clouds_rows(&args.pairs.query, args.pairs.batch));
    using Pool = WarpPool<Neighbor<T>>;
    const auto kernel =
        plan.k <= 32 ? search_by_block<T, WarpList<Neighbor<T>>> : search_by_block<T, Pool>;
    return launch(ctx, kernel, {rows, 32 * warps, warps * selector_bytes<Pool>(plan.k)}, args,
                  plan);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (method.packets) return launch_by_packet(ctx, args, plan);
    if (plan.k == 1) return search_with<WarpMinimum>(ctx, args, plan);
  }
  if (plan.k <= 32) return search_with<WarpList<Neighbor<T>>>(ctx, args, plan);
  return search_with<WarpPool<Neighbor<T>>>(ctx, args, plan);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_knn_cuda(pcops_context* ctx, const pcops_knn_args* args) {
  using namespace pcops;
  return with_real(ctx, args->pairs.dtype, [&](auto type) {
    const Method method = choose_method(*args, device_info(ctx));
    SearchPlan<decltype(type)> plan;
    PCOPS_TRY(plan_search(ctx, args->pairs, args->k, method, false, &plan));
    return search(ctx, *args, method, plan);
  });
}

// One pair of indexes serves both directions.
extern "C" pcops_status pcops_mutual_nearest_cuda(pcops_context* ctx,
                                                  const pcops_mutual_nearest_args* args) {
  using namespace pcops;
  const pcops_knn_args &there = args->from[0], &back = args->from[1];
  return with_real(ctx, there.pairs.dtype, [&](auto type) {
    const Method first = choose_method(there, device_info(ctx)),
                 second = choose_method(back, device_info(ctx));
    SearchPlan<decltype(type)> plan;
    PCOPS_TRY(
        plan_search(ctx, there.pairs, 1, {false, first.indexed || second.indexed}, true, &plan));
    PCOPS_TRY(search(ctx, there, first, plan));
    std::swap(plan.index, plan.queries);
    return search(ctx, back, second, plan);
  });
}
