// The softmax over segments and its gradient: one pass for each segment's sums, one for the rows.
#include <cfloat>

#include "cuda/rows/segments.cuh"
#include "pcops/rows.h"

namespace pcops::rows {
namespace {

struct Job : pcops_segment_softmax_args {
  // For each segment, rows of the wide type: the peak, 1 / mass and, for a gradient, moment / mass.
  void* summaries;
};

// With e = exp(x - peak) for each term x, `mass` is the sum of e, and `moment` that of e * grad.
// The peak starts finite, so that -inf alone gives a mass of 0 and no NaN.
template <typename T, int kWidth, bool kGradient>
struct alignas(kWidth > 1 ? 16 : sizeof(Real<T>)) Sums {
  using Args = Job;
  using R = Real<T>;
  static constexpr int N = kWidth, kParts = kGradient ? 3 : 2;
  static constexpr int kResidentBlocks = kGradient || sizeof(R) == 8 ? 6 : 8;
  struct Loaded {
    Pack<T, N> in, grad;
  };

  R parts[kParts][N] = {};  // the peak, the mass and the moment

  __device__ Sums() {
#pragma unroll
    for (int j = 0; j < N; j++) parts[0][j] = static_cast<R>(sizeof(R) == 8 ? -DBL_MAX : -FLT_MAX);
  }

  static __device__ row_term term_of(const Job&, int32_t entry) { return {entry, entry}; }

  static __device__ Loaded load(const Job& a, row_term term, uint32_t channel) {
    const int64_t at = term.source * a.channels + channel;
    return {pack_at<T, N>(a.in, at), kGradient ? pack_at<T, N>(a.grad, at) : Pack<T, N>{}};
  }

  // Scales down whichever side has the lower peak.
  __device__ void join(int j, R peak, R mass, R moment) {
    const bool higher = peak > parts[0][j];
    const R ratio = exp(-fabs(peak - parts[0][j])), old = higher ? ratio : 1,
            fresh = higher ? 1 : ratio;
    parts[0][j] = higher ? peak : parts[0][j];
    parts[1][j] = parts[1][j] * old + mass * fresh;
    if constexpr (kGradient) parts[2][j] = parts[2][j] * old + moment * fresh;
  }

  __device__ void add(const Job&, row_term, const Loaded& loaded) {
#pragma unroll
    for (int j = 0; j < N; j++)
      join(j, static_cast<R>(loaded.in.at[j]), 1, static_cast<R>(loaded.grad.at[j]));
  }

  __device__ void merge(const Sums later) {
#pragma unroll
    for (int j = 0; j < N; j++)
      join(j, later.parts[0][j], later.parts[1][j], later.parts[kParts - 1][j]);
  }

  __device__ void store(const Job& a, int64_t segment, uint32_t channel, int32_t) {
#pragma unroll
    for (int j = 0; j < N; j++) {
      if constexpr (kGradient) parts[2][j] /= parts[1][j];
      parts[1][j] = isinf(parts[0][j]) ? NAN : 1 / parts[1][j];
    }
#pragma unroll
    for (int part = 0; part < kParts; part++)
      store_pack<R>(a.summaries, (segment * kParts + part) * a.channels + channel, parts[part]);
  }
};

template <typename T, int N, bool kGradient>
__global__ void __launch_bounds__(kThreads) normalize(const Job a, const pcops_fault_flag fault) {
  using Total = Sums<T, N, kGradient>;
  using R = Real<T>;
  own_pack(a.rows, a.channels / N, [&](int64_t row, int64_t pack) {
    const auto loaded = Total::load(a, Total::term_of(a, row), pack * N);
    const int64_t segment = pcops_checked_index(pcops_index_at(a.index, row), a.segments, fault);
    R out[N] = {};
    if (segment >= 0) {
      const auto part = [&](int i) {
        return pack_at<R, N>(a.summaries, (segment * Total::kParts + i) * a.channels + pack * N);
      };
      const Pack<R, N> peak = part(0), scale = part(1), mean = part(Total::kParts - 1);
#pragma unroll
      for (int j = 0; j < N; j++) {
        out[j] = exp(static_cast<R>(loaded.in.at[j]) - peak.at[j]) * scale.at[j];
        if (kGradient) out[j] *= static_cast<R>(loaded.grad.at[j]) - mean.at[j];
      }
    }
    store_pack<T>(a.out, row * a.channels + pack * N, out);
  });
}

template <typename T, int N, bool kGradient>
pcops_status softmax(pcops_context* ctx, const pcops_segment_softmax_args& a,
                     const Segments& list) {
  using Total = Sums<T, N, kGradient>;
  Real<T>* summaries;
  PCOPS_TRY_ALLOCATE(ctx, summaries, a.segments * Total::kParts * a.channels);
  const Job job = {a, summaries};
  PCOPS_TRY(reduce_segments<Total>(ctx, job, list));
  return launch(ctx, normalize<T, N, kGradient>, shape_for(a.rows, a.channels / N), job,
                ctx->fault);
}

}  // namespace

extern "C" pcops_status pcops_segment_softmax_cuda(pcops_context* ctx,
                                                   const pcops_segment_softmax_args* a) {
  Segments list;
  PCOPS_TRY(list_segments(ctx, {a->rows, a->segments, a->index, a->ptr, false}, &list));
  return with_packs(
      ctx, a->dtype, a->channels, {a->in, a->grad, a->out}, [&](auto element, auto width) {
        using T = decltype(element);
        constexpr int N =
            std::min(decltype(width)::value, 4);  // wider packs would run out of registers
        return a->grad ? softmax<T, N, true>(ctx, *a, list) : softmax<T, N, false>(ctx, *a, list);
      });
}

}  // namespace pcops::rows
