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
  const int64_t index = pcops_neighbor_in_cloud(
      pcops_index_at(args.idx, slot), cloud_first_index(points, b), cloud_rows(points, b), fault);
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
  const int64_t rows = clouds_rows(&args.pairs.query, args.pairs.batch), dim = args.pairs.dim;
  for (int64_t at = thread_index(); at < rows * dim; at += thread_count()) {
    const int64_t row = at / dim, d = at % dim,
                  b = cloud_of_row(&args.pairs.query, args.pairs.batch, row);
    T sum = args.grad_per_cloud && isnan(static_cast<const T*>(args.grad)[b]) ? NAN : 0;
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

// kTeam lanes take one point, and add its terms in a fixed order. One point may be the neighbour of
// very many, so each span of kSpan sorted terms that belongs to a single point is summed
// beforehand.
constexpr unsigned kTeam = 8, kSpan = 256;

// What the sorted terms from `begin` to `end`, `step` apart, add to one coordinate of a point.
template <typename T>
__device__ T sum_terms(const Args& args, const InverseIndex& slots, int64_t b, int64_t row,
                       int64_t d, unsigned begin, unsigned end, unsigned step) {
  const int64_t dim = args.pairs.dim;
  T sum = 0;
#pragma unroll 4
  for (unsigned i = begin; i < end; i += step) {
    const int slot = slots.order[i];
    sum -= pull<T>(args, b, slot, slot / static_cast<int>(args.k) * dim + d, row * dim + d);
  }
  return sum;
}

// A warp takes one span.
template <typename T>
__global__ void sum_spans(Args args, InverseIndex slots, T* sums) {
  const pcops_cloud_pairs& pairs = args.pairs;
  const int64_t span = thread_index() / 32;
  if (span >= slots.count / kSpan) return;
  const auto begin = static_cast<unsigned>(span * kSpan), end = begin + kSpan;
  const int64_t row = slots.targets[begin];
  if (row != slots.targets[end - 1] || row >= clouds_rows(&pairs.points, pairs.batch)) return;
  const int64_t b = cloud_of_row(&pairs.points, pairs.batch, row);
  for (int64_t d = 0; d < pairs.dim; d++) {
    const T sum = warp_sum(sum_terms<T>(args, slots, b, row, d, begin + lane_index(), end, 32));
    if (lane_index() == 0) sums[span * pairs.dim + d] = sum;
  }
}

template <typename T>
__global__ void pull_points(Args args, InverseIndex slots, const T* span_sums) {
  const pcops_cloud_pairs& pairs = args.pairs;
  const int64_t row = thread_index() / kTeam;
  if (row >= clouds_rows(&pairs.points, pairs.batch)) return;
  const int64_t b = cloud_of_row(&pairs.points, pairs.batch, row);
  const unsigned member = threadIdx.x % kTeam;
  const unsigned team = ((1U << kTeam) - 1) << (lane_index() - member);
  const uint32_t edge = slots.search(row + member % 2);
  const uint32_t begin = __shfl_sync(team, edge, 0, kTeam), end = __shfl_sync(team, edge, 1, kTeam);
  // The point's whole spans lie from `head` to `tail`.
  const uint32_t head = min((begin + kSpan - 1) / kSpan * kSpan, end);
  const uint32_t tail = max(end / kSpan * kSpan, head);
  for (int64_t d = 0; d < pairs.dim; d++) {
    T sum = sum_terms<T>(args, slots, b, row, d, begin + member, head, kTeam);
#pragma unroll 4
    for (uint32_t span = head / kSpan + member; span < tail / kSpan; span += kTeam) {
      sum += span_sums[span * pairs.dim + d];
    }
    sum = warp_sum<kTeam>(sum + sum_terms<T>(args, slots, b, row, d, tail + member, end, kTeam));
    if (member == 0) static_cast<T*>(args.grad_points)[row * pairs.dim + d] = sum;
  }
}

template <typename T>
pcops_status sum_points_in_order(pcops_context* ctx, const Args& args) {
  const pcops_cloud_pairs& pairs = args.pairs;
  const int64_t count = clouds_rows(&pairs.query, pairs.batch) * args.k;
  const int64_t rows = clouds_rows(&pairs.points, pairs.batch);
  if (count > INT32_MAX) {
    return pcops_fail(ctx, PCOPS_INVALID_ARGUMENT,
                      "a deterministic gradient takes fewer than 2^31 neighbours in all");
  }
  // Packed indices are already rows of the whole batch.
  const int64_t groups = clouds_are_packed(&pairs.points) ? 1 : pairs.batch, spans = count / kSpan;
  InverseIndex slots;
  PCOPS_TRY(invert_index(ctx, {args.idx, groups, count / groups, rows / groups}, false, &slots));
  T* span_sums = nullptr;
  if (spans > 0) {
    PCOPS_TRY_ALLOCATE(ctx, span_sums, spans * pairs.dim);
    PCOPS_TRY(launch(ctx, sum_spans<T>, over(32 * spans), args, slots, span_sums));
  }
  return launch(ctx, pull_points<T>, over(kTeam * rows), args, slots, span_sums);
}

template <typename T>
pcops_status differentiate(pcops_context* ctx, const Args& args) {
  const pcops_cloud_pairs& pairs = args.pairs;
  const int64_t rows = clouds_rows(&pairs.points, pairs.batch);
  T* scattered = rows > 0 ? static_cast<T*>(args.grad_points) : nullptr;
  if (scattered && args.deterministic) {
    PCOPS_TRY(sum_points_in_order<T>(ctx, args));
    scattered = nullptr;
  } else if (scattered) {
    PCOPS_TRY(fill_bytes(ctx, scattered, 0, rows * pairs.dim * sizeof(T)));
  }
  if (!scattered && !args.grad_query) return PCOPS_OK;
  const unsigned blocks = blocks_for(clouds_rows(&pairs.query, pairs.batch) * pairs.dim, kThreads);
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
