// The dot products of the rows that a table links, by a team of lanes for each entry.
#include "cuda/base/warp.cuh"
#include "cuda/rows/packs.cuh"
#include "pcops/rows.h"

namespace pcops::rows {
namespace {

constexpr int kTeam = 8;

// Teams take a row's entries one after another, so that it leaves memory once.
template <typename T, int N>
__global__ void multiply(const pcops_row_products_args a, const pcops_fault_flag fault) {
  const int64_t team = thread_index() / kTeam;
  if (team >= a.width * a.depth) return;
  const int64_t row = static_cast<uint32_t>(team) / static_cast<uint32_t>(a.depth);
  const int64_t entry = a.row_major ? team : (team - row * a.depth) * a.width + row;
  const int64_t source = pcops_checked_index(pcops_index_at(a.table, entry), a.rows, fault);
  Real<T> sum = 0;
#pragma unroll 2
  for (int c = threadIdx.x % kTeam * N; c < (source < 0 ? 0 : a.channels); c += kTeam * N) {
    const auto own = pack_at<T, N>(a.own, row * a.channels + c),
               named = pack_at<T, N>(a.named, source * a.channels + c);
#pragma unroll
    for (int j = 0; j < N; j++)
      sum += static_cast<Real<T>>(own.at[j]) * static_cast<Real<T>>(named.at[j]);
  }
  sum = warp_sum<kTeam>(sum);
  if (threadIdx.x % kTeam == 0) static_cast<Real<T>*>(a.out)[entry] = sum;
}

}  // namespace

extern "C" pcops_status pcops_row_products_cuda(pcops_context* ctx,
                                                const pcops_row_products_args* a) {
  return with_packs(ctx, a->dtype, a->channels, {a->named, a->own}, [&](auto element, auto width) {
    return launch(ctx, multiply<decltype(element), decltype(width)::value>,
                  over(a->width * a->depth * kTeam), *a, ctx->fault);
  });
}

}  // namespace pcops::rows
