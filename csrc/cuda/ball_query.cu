#include "cuda/spatial_index.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 32 * SearchPlan<float>::kWarps;

template <typename T>
struct BallSearch {
  Site<T> query;
  WarpPool<int> best;
  T inner, outer, core;  // squared; the ball also holds what is no further than `core`
  int scanned = 0;       // the lower indices are dealt with

  __device__ bool holds(Site<T> p) const {
    const T d = dist2_between(query, p);
    return (inner <= d && d < outer) || d <= core;
  }

  __device__ Prospect<int> assess(Site<T> low, Site<T> high) const {
    const bool reached = dist2_to_box(query, low, high) <= outer;
    return {reached ? low.index : PCOPS_NO_POINT, static_cast<unsigned>(low.index)};
  }

  __device__ void visit(Site<T> p) {
    best.offer(holds(p) && p.index >= scanned ? p.index : PCOPS_NO_POINT);
  }

  // Reads points in order, until the ball is full or the index would be faster. Writes the hits and
  // returns their number.
  __device__ int scan(const Cloud<T>& points, bool indexed, int k, int64_t* idx) {
    constexpr int kSteps = 4;
    int count = 0;
    while (scanned < points.length) {
      bool hit[kSteps];
#pragma unroll
      for (int j = 0; j < kSteps; j++) {
        const unsigned i = static_cast<unsigned>(scanned) + 32 * j + lane_index();
        hit[j] = holds(load_site(points.data, 3, min(i, points.length - 1U))) && i < points.length;
      }
#pragma unroll
      for (int j = 0; j < kSteps; j++) {
        const unsigned hits = __ballot_sync(kFullWarp, hit[j]);
        const int slot = count + __popc(hits & ((1U << lane_index()) - 1));
        if (hit[j] && slot < k) idx[slot] = scanned + 32 * j + lane_index();
        count += __popc(hits);
      }
      scanned += min(32 * kSteps, points.length - scanned);
      if (count >= k) return k;
      if (indexed && !pcops_ball_is_dense(count, scanned, points.length, k)) break;
    }
    return count;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ball_query(pcops_ball_query_args args, SearchPlan<T> plan) {
  const T inner = static_cast<T>(args.min_radius), outer = static_cast<T>(args.radius);
  const auto answer = [&](int64_t b, int64_t row, Site<T> query, WarpPool<int> best) {
    BallSearch<T> search = {query, best, inner * inner, outer * outer,
                            args.keep_coincident ? T{0} : T{-1}};
    const Cloud<T> points(args.pairs.points, b, 3, plan.fault);
    int64_t* idx = args.idx + row * args.k;
    int count = 0;
    if (!isnan(query.x)) {
      count = search.scan(points, plan.index.sites != nullptr, plan.k, idx);
      if (count < plan.k && search.scanned < points.length) {
        search.best.k -= count;
        walk(plan.index, b, search);
        search.best.finish();
      }
    }
#pragma unroll 1
    for (int64_t i = lane_index(); count + i < args.k; i += 32) {
      const int found = search.best.at(i);
      idx[count + i] = found == PCOPS_NO_POINT ? -1 : found;
    }
  };
  plan.template for_each_query<WarpPool<int>>(args.pairs, answer);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_ball_query_cuda(pcops_context* ctx,
                                              const pcops_ball_query_args* args) {
  using namespace pcops;
  return with_real(ctx, args->pairs.dtype, [&](auto type) {
    return launch_search<WarpPool<int>>(ctx, ball_query<decltype(type)>, *args);
  });
}
