// The gradient of the squared distances to neighbours, by atomics or in a fixed order.
#include "common/neighbors/search.h"
#include "cuda/base/invert_index.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
using Args = pcops_knn_backward_args;

// The neighbour's row in the whole batch, or -1.
__device__ int64_t neighbor_row(const Args& args, int64_t b, int64_t slot, pcops_fault_flag fault) {
  const pcops_clouds* points = &args.pairs.points;
  const int64_t index =
      pcops_checked_index(pcops_index_at(args.idx, slot), cloud_rows(points, b), fault);
  return index < 0 ? -1 : cloud_first_row(points, b) + index;
}

template <typename T>
__device__ T pull(const Args& args, int64_t b, int64_t slot, int64_t query_at, int64_t point_at) {
  return 2 * static_cast<const T*>(args.grad)[args.grad_per_cloud ? b : slot] *
         (static_cast<const T*>(args.pairs.query.data)[query_at] -
          static_cast<const T*>(args.pairs.points.data)[point_at]);
}

// A thread takes one coordinate of one query. `scattered` is null, or zeroed point gradients.
template <typename T>
__global__ void pull_queries(Args args, T* scattered, pcops_fault_flag fault) {
  const int64_t rows = cloud_first_row(&args.pairs.query, args.pairs.batch), dim = args.pairs.dim;
  for (int64_t at = thread_index(); at < rows * dim; at += thread_count()) {
    const int64_t row = at / dim, d = at % dim,
                  b = cloud_of_row(&args.pairs.query, args.pairs.batch, row);
    T sum = 0;
#pragma unroll 2
    for (int64_t slot = row * args.k; slot < (row + 1) * args.k; slot++) {
      const int64_t neighbor = neighbor_row(args, b, slot, fault);
      if (neighbor < 0) continue;
      const T term = pull<T>(args, b, slot, at, neighbor * dim + d);
      sum += term;
      if (scattered) atomicAdd(scattered + neighbor * dim + d, -term);
    }
    if (args.grad_query) static_cast<T*>(args.grad_query)[at] = sum;
  }
}

// kTeam lanes take one point, and add its terms in a fixed order.
constexpr int kTeam = 8;

template <typename T>
__global__ void pull_points(Args args, InverseIndex slots) {
  const int64_t dim = args.pairs.dim;
  const int64_t row = thread_index() / kTeam, b = row / args.pairs.points.size;
  if (b >= args.pairs.batch) return;
  const unsigned member = threadIdx.x % kTeam;
  const unsigned team = ((1U << kTeam) - 1) << (lane_index() - member);
  const uint32_t edge = slots.search(row + member % 2);
  const uint32_t begin = __shfl_sync(team, edge, 0, kTeam), end = __shfl_sync(team, edge, 1, kTeam);
  for (int64_t d = 0; d < dim; d++) {
    T sum = 0;
#pragma unroll 4
    for (uint32_t i = begin + member; i < end; i += kTeam) {
      const int slot = slots.order[i];
      sum -= pull<T>(args, b, slot, slot / static_cast<int>(args.k) * dim + d, row * dim + d);
    }
    sum = warp_sum<kTeam>(sum);
    if (member == 0) static_cast<T*>(args.grad_points)[row * dim + d] = sum;
  }
}

template <typename T>
pcops_status sum_points_in_order(pcops_context* ctx, const Args& args) {
  const int64_t count = args.pairs.batch * args.pairs.query.size * args.k;
  const int64_t rows = args.pairs.batch * args.pairs.points.size;
  if (count > INT32_MAX) {
    return pcops_fail(ctx, PCOPS_INVALID_ARGUMENT,
                      "a deterministic gradient takes fewer than 2^31 neighbours in all");
  }
  const GroupedIndex index = {args.idx, args.pairs.batch, args.pairs.query.size * args.k,
                              args.pairs.points.size};
  InverseIndex slots;
  PCOPS_TRY(invert_index(ctx, index, false, &slots));
  return launch(ctx, pull_points<T>, {blocks_for(rows, kThreads / kTeam), kThreads}, args, slots);
}

template <typename T>
pcops_status differentiate(pcops_context* ctx, const Args& args) {
  const pcops_cloud_pairs& pairs = args.pairs;
  T* scattered = pairs.points.size > 0 ? static_cast<T*>(args.grad_points) : nullptr;
  if (scattered && args.deterministic) {
    PCOPS_TRY(sum_points_in_order<T>(ctx, args));
    scattered = nullptr;
  } else if (scattered) {
    PCOPS_TRY(
        fill_bytes(ctx, scattered, 0, pairs.batch * pairs.points.size * pairs.dim * sizeof(T)));
  }
  if (!scattered && !args.grad_query) return PCOPS_OK;
  const unsigned blocks = blocks_for(pairs.batch * pairs.query.size * pairs.dim, kThreads);
  return launch(ctx, pull_queries<T>, {blocks, kThreads}, args, scattered, ctx->fault);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_knn_backward_cuda(pcops_context* ctx,
                                                const pcops_knn_backward_args* args) {
  return pcops::with_real(ctx, args->pairs.dtype, [&](auto type) {
    return pcops::differentiate<decltype(type)>(ctx, *args);
  });
}
