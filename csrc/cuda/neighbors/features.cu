// kNN and ball query in more than three dimensions, in one pass that keeps each query's best
// entries.
#include "cuda/neighbors/brute_force.cuh"

namespace pcops {
namespace {

using namespace brute_force;

// Too few queries to fill the GPU are searched in several parts of their cloud at once.
template <typename T>
struct Parts {
  int64_t count, size;
  Neighbor<T>* found;  // (rows, count, k), or null for one part
};

template <typename T, typename Selector>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 4 : 2)
    search_parts(const __grid_constant__ pcops_search_args args, int k, Parts<T> parts,
                 pcops_fault_flag fault) {
  const pcops_cloud_pairs& pairs = args.knn.pairs;
  const int64_t b = cloud_of_tile(&pairs.query, pairs.batch, blockIdx.x, kBlockQueries);
  const int64_t first =
      (blockIdx.x - cloud_first_tile(&pairs.query, b, kBlockQueries)) * kBlockQueries;
  const int64_t part = blockIdx.y;
  const int own = warp_index() * kQueries;
  const Cloud<T> queries(pairs.query, b, pairs.dim, fault),
      points(pairs.points, b, pairs.dim, fault);
  const Ball<T> ball(args);
  Selector best[kQueries];
#pragma unroll 1
  for (int q = 0; q < kQueries; q++) best[q] = Selector(k, own + q);
  const int64_t end =
      first < queries.length ? pcops_min((part + 1) * parts.size, points.length) : 0;
  sweep(queries, first, usable_queries(queries, first), points, part * parts.size, end, kTile,
        [&](int q, int64_t start, Pack<T, kPerLane> distances) {
          Selector kept = best[q];
#pragma unroll
          for (int p = 0; p < kPerLane; p++) {
            kept.offer(rank(args, ball, points, start + 32 * p + lane_index(), distances.at[p]));
          }
          best[q] = kept;
        });
#pragma unroll 1
  for (int q = 0; q < kQueries && first + own + q < cloud_rows(&pairs.query, b); q++) {
    const int64_t row = cloud_first_row(&pairs.query, b) + first + own + q;
    best[q].finish();
    if (!parts.found) write_neighbors(best[q], args.knn, b, row);
    for (int i = lane_index(); parts.found && i < k; i += 32) {
      parts.found[(row * parts.count + part) * k + i] = best[q].at(i);
    }
  }
}

// A warp takes one query.
template <typename T, typename Selector>
__global__ void join_parts(pcops_knn_args args, int k, Parts<T> parts) {
  const int64_t count = parts.count * k, row = blockIdx.x;
  const Neighbor<T>* found = parts.found + row * count;
  Selector best(k, 0);
  for (int64_t i = lane_index(); i < count + lane_index(); i += 32) {
    best.offer(i < count ? found[i] : no_entry<Neighbor<T>>());
  }
  best.finish();
  write_neighbors(best, args, cloud_of_row(&args.pairs.query, args.pairs.batch, row), row);
}

template <typename T, typename Selector>
pcops_status search(pcops_context* ctx, const pcops_search_args& args, int k) {
  const pcops_cloud_pairs& pairs = args.knn.pairs;
  const int64_t n = pairs.points.size, rows = clouds_rows(&pairs.query, pairs.batch);
  const int64_t groups = clouds_tiles(&pairs.query, pairs.batch, kBlockQueries);
  // Most groups of a packed batch may be empty.
  const int64_t busy =
      clouds_are_packed(&pairs.query) ? pcops_ceil_div(rows, kBlockQueries) : groups;
  const int64_t wanted = pcops_max(4 * device_info(ctx).multiprocessors / busy, 1);
  // A part that held few more than k points would only pass them on.
  Parts<T> parts{};
  parts.size = pcops_round_up(pcops_max(pcops_ceil_div(n, wanted), 8 * int64_t{k}), kTile);
  parts.count = blocks_for(n, parts.size);
  if (parts.count > 1) PCOPS_TRY_ALLOCATE(ctx, parts.found, rows * parts.count * k);

  const size_t bytes = selector_bytes<Selector>(k);
  const dim3 grid(static_cast<unsigned>(groups), static_cast<unsigned>(parts.count));
  PCOPS_TRY(launch(ctx, search_parts<T, Selector>, {grid, kThreads, kBlockQueries * bytes}, args, k,
                   parts, ctx->fault));
  if (parts.count == 1) return PCOPS_OK;
  return launch(ctx, join_parts<T, Selector>, {static_cast<unsigned>(rows), 32, bytes}, args.knn, k,
                parts);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_search_features_cuda(pcops_context* ctx,
                                                   const pcops_search_args* args) {
  using namespace pcops;
  const pcops_kernel kernel = choose_for_features(*args, device_info(ctx));
  pcops_note_kernel(kernel);
  if (kernel == CUDA_KNN_SELECT) return search_by_selection(ctx, *args);
  const int k = static_cast<int>(pcops_clamp(args->knn.pairs.points.size, 1, args->knn.k));
  return with_real(ctx, args->knn.pairs.dtype, [&](auto type) {
    using T = decltype(type);
    return k <= 32 ? search<T, WarpList<Neighbor<T>>>(ctx, *args, k)
                   : search<T, WarpPool<Neighbor<T>>>(ctx, *args, k);
  });
}
