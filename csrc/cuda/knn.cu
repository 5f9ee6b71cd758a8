#include "cuda/spatial_index.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 32 * SearchPlan<float>::kWarps;

template <typename T, typename Selector>
struct NearestSearch {
  Site<T> query;
  Selector best;
  float alpha;

  // The far corner's share sends the walk to the tighter of two boxes that are about as near.
  __device__ Prospect<Neighbor<T>> assess(Site<T> low, Site<T> high) const {
    const T near = dist2_to_box(query, low, high);
    const T far = squared_norm(fmin(low.x - query.x, query.x - high.x),
                               fmin(low.y - query.y, query.y - high.y),
                               fmin(low.z - query.z, query.z - high.z));
    return {{low.index, near}, __float_as_uint(static_cast<float>(near + alpha * far))};
  }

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
};

template <typename T, typename Selector>
__global__ void __launch_bounds__(kThreads) knn_by_warp(pcops_knn_args args, SearchPlan<T> plan) {
  const auto answer = [&](int64_t b, int64_t row, Site<T> query, Selector best) {
    NearestSearch<T, Selector> search = {query, best, plan.alpha};
    if (!plan.index.sites) {
      const Cloud<T> points(args.pairs.points, b, args.pairs.dim, plan.fault);
      if (!isnan(query.x)) search.visit_all(points);
    } else if (!isnan(query.x)) {
      walk(plan.index, b, search);
    }
    search.best.finish();
    write_neighbors(search.best, args, row);
  };
  plan.template for_each_query<Selector>(args.pairs, answer);
}

constexpr int kTinyCloud = 1024, kFew = 4;

// With a tiny cloud in shared memory and few neighbours to keep, a thread is enough for a query.
template <typename T, int K>
__global__ void __launch_bounds__(kThreads)
    knn_by_thread(pcops_knn_args args, unsigned blocks_per_cloud, pcops_fault_flag fault) {
  __shared__ Site<T> sites[kTinyCloud];
  const int64_t b = blockIdx.x / blocks_per_cloud;
  const unsigned place = blockIdx.x % blocks_per_cloud * kThreads + threadIdx.x;
  const Cloud<T> points(args.pairs.points, b, args.pairs.dim, fault);
  const Site<T> query = Cloud<T>(args.pairs.query, b, args.pairs.dim, fault)[place];
  for (int i = threadIdx.x; i < points.length; i += kThreads) sites[i] = points[i];
  __syncthreads();
  if (place >= args.pairs.query.size) return;
  Neighbor<T> best[K];
  for (auto& slot : best) slot = no_entry<Neighbor<T>>();
  // Indices fall, so that a tie goes to the newcomer.
#pragma unroll 8
  for (int i = points.length - 1; i >= 0; i--) {
    const Neighbor<T> added = {i, dist2_between(query, sites[i])};
    if (!(added.dist2 <= best[K - 1].dist2)) continue;
#pragma unroll
    for (int j = K - 1; j >= 0; j--) {
      if (added.dist2 <= best[j].dist2) {
        best[j] = j > 0 && added.dist2 <= best[j - 1].dist2 ? best[j - 1] : added;
      }
    }
  }
#pragma unroll
  for (int j = 0; j < K; j++) {
    if (j < args.k) write_neighbor(best[j], args, (b * args.pairs.query.size + place) * args.k + j);
  }
}

template <typename T, typename Selector>
pcops_status search_by_warp(pcops_context* ctx, const pcops_knn_args& args) {
  return launch_search<Selector>(ctx, knn_by_warp<T, Selector>, args);
}

template <typename T>
pcops_status search(pcops_context* ctx, const pcops_knn_args& args) {
  const int64_t n = args.pairs.points.size, m = args.pairs.query.size;
  if (args.k <= kFew && n <= knob("THREAD", 512)) {
    const unsigned blocks = blocks_for(m, kThreads);
    return launch(ctx, args.k == 1 ? knn_by_thread<T, 1> : knn_by_thread<T, kFew>,
                  {static_cast<unsigned>(blocks * args.pairs.batch), kThreads}, args, blocks,
                  ctx->fault);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (args.k == 1) return search_by_warp<T, WarpMinimum>(ctx, args);
  }
  if (pcops_min(args.k, n) <= 32) return search_by_warp<T, WarpList<Neighbor<T>>>(ctx, args);
  return search_by_warp<T, WarpPool<Neighbor<T>>>(ctx, args);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_knn_cuda(pcops_context* ctx, const pcops_knn_args* args) {
  return pcops::with_real(ctx, args->pairs.dtype,
                          [&](auto type) { return pcops::search<decltype(type)>(ctx, *args); });
}
