// Ball query with a warp to a query: it reads points in order, and then walks the tree.
#include "common/neighbors/kernels.h"
#include "cuda/neighbors/search.cuh"

namespace pcops {
namespace {

// One query's search, by a warp.
template <typename T>
struct BallSearch {
  static constexpr bool kChangesCourse = false;

  Site<T> query;
  WarpPool<int> best;
  Ball<T> ball;
  int scanned = 0;  // the lower indices are dealt with

  __device__ bool holds(Site<T> p) const { return ball.holds(dist2_between(query, p)); }

  __device__ int bound() const { return best.bound; }
  __device__ Prospect<int> assess(Box<T> box) const {
    return assess_for_ball(ball, dist2_between(query, box), box);
  }
  __device__ bool confirm(const Box<T>&) const { return true; }
  __device__ void visit(Site<T> p) {
    best.offer(holds(p) && p.index >= scanned ? p.index : PCOPS_NO_POINT);
  }

  // Reads points in order, until the ball is full or the index would be faster. Writes the hits and
  // returns their number.
  __device__ __forceinline__ int scan(const Cloud<T>& points, int dim, bool indexed, int k,
                                      int first, int64_t* idx) {
    constexpr int kSteps = 4;
    int count = 0;
    while (scanned < points.length) {
      bool hit[kSteps];
#pragma unroll
      for (int j = 0; j < kSteps; j++) {
        const unsigned i = static_cast<unsigned>(scanned) + 32 * j + lane_index();
        hit[j] =
            holds(load_site(points.data, dim, min(i, points.length - 1U))) && i < points.length;
      }
#pragma unroll
      for (int j = 0; j < kSteps; j++) {
        const unsigned hits = __ballot_sync(kFullWarp, hit[j]);
        const int slot = count + count_below(hits);
        if (hit[j] && slot < k) idx[slot] = first + scanned + 32 * j + lane_index();
        count += __popc(hits);
      }
      scanned += min(32 * kSteps, points.length - scanned);
      if (count >= k) return k;
      if (indexed && !pcops_ball_is_dense(count, scanned, points.length, k)) break;
    }
    return count;
  }

  static __device__ void answer(const pcops_ball_query_args& args, const SearchPlan<T>& plan,
                                int64_t b, int64_t row, Site<T> query, WarpPool<int> best) {
    BallSearch search = {query, best, Ball<T>(args)};
    const Cloud<T> points(args.pairs.points, b, args.pairs.dim, plan.fault);
    const auto first = static_cast<int>(cloud_first_index(&args.pairs.points, b));
    int64_t* idx = args.idx + row * args.k;
    int count = 0;
    if (!isnan(query.x)) {
      const bool indexed = plan.index.sites != nullptr;
      count = points.dim == 3 ? search.scan(points, 3, indexed, plan.k, first, idx)
                              : search.scan(points, points.dim, indexed, plan.k, first, idx);
      if (count < plan.k && search.scanned < points.length) {
        search.best.k -= count;
        walk(plan.index, b, search);
        search.best.finish();
      }
    }
#pragma unroll 1
    for (int64_t i = lane_index(); count + i < args.k; i += 32) {
      idx[count + i] = public_index(search.best.at(i), first);
    }
  }
};

template <typename T>
pcops_status search(pcops_context* ctx, const pcops_ball_query_args& args) {
  const Method method = choose_method(args, device_info(ctx));
  pcops_note_kernel(method.kernel(CUDA_BALL_QUERY_WARP_SCAN));
  if (method.selects) return search_by_selection(ctx, pcops_ball_search(&args));
  SearchPlan<T> plan;
  PCOPS_TRY(plan_search(ctx, args.pairs, args.k, method, false, &plan));
  if constexpr (std::is_same_v<T, float>) {
    if (method.packets) return launch_by_packet(ctx, args, plan);
  }
  return launch_by_warp<BallSearch<T>, WarpPool<int>>(ctx, args, plan);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_ball_query_cuda(pcops_context* ctx,
                                              const pcops_ball_query_args* args) {
  return pcops::with_real(ctx, args->pairs.dtype,
                          [&](auto type) { return pcops::search<decltype(type)>(ctx, *args); });
}
