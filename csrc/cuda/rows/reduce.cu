// Row reductions. A thread owns a few channels of one output row, and takes its terms in the
// table's order.
#include "common/rows/kernels.h"
#include "cuda/rows/segments.cuh"

namespace pcops::rows {
namespace {

using Args = pcops_reduce_rows_args;

__device__ int64_t place_of(const Args& a, row_term term, uint32_t channel) {
  return uint64_t{static_cast<uint32_t>(term.source)} * static_cast<uint32_t>(a.channels) + channel;
}

// What the totals of this file share. See segments.cuh for their interface.
template <typename Element, int kWidth, bool kIsAligned = true>
struct alignas(kWidth > 1 ? 16 : std::max(sizeof(Element), sizeof(float))) Values {
  using Args = pcops_reduce_rows_args;
  using T = Element;
  using Wide = std::conditional_t<std::is_integral_v<T>, T, Real<T>>;
  static constexpr int N = kWidth;
  [[maybe_unused]] static constexpr bool kAligned = kIsAligned;
  [[maybe_unused]] static constexpr int kResidentBlocks =
      sizeof(Wide) == 4 && N <= 4 ? (kCompilingForAmpere ? 10 : 8) : 6;

  Wide values[N] = {};

  static __device__ row_term term_of(const Args& a, int32_t entry) {
    return scattered_term(&a, entry);
  }
  static __device__ Pack<T, N> row_of(const Args& a, row_term term, uint32_t channel) {
    return pack_at<T, N, kAligned>(a.in, place_of(a, term, channel));
  }
};

// The weighted sum of some terms.
template <typename T, int N, bool kAligned = true>
struct Sum : Values<T, N, kAligned> {
  using Wide = typename Values<T, N, kAligned>::Wide;
  struct Loaded {
    Pack<T, N> pack;
    Wide factor;
  };

  static __device__ Loaded load(const Args& a, row_term term, uint32_t channel) {
    Loaded loaded = {Sum::row_of(a, term, channel), 1};
    if (a.weights) loaded.factor = static_cast<const Wide*>(a.weights)[term.entry];
    if (a.mode == PCOPS_ROWS_MEAN_BACKWARD) loaded.factor = a.record[term.source];
    return loaded;
  }

  __device__ void add(const Args& a, row_term, const Loaded& loaded) {
    Wide factor = loaded.factor;
    if (a.mode == PCOPS_ROWS_MEAN_BACKWARD) factor = 1 / factor;
#pragma unroll
    for (int j = 0; j < N; j++) this->values[j] += factor * static_cast<Wide>(loaded.pack.at[j]);
  }

  __device__ void merge(const Sum later) {
#pragma unroll
    for (int j = 0; j < N; j++) this->values[j] += later.values[j];
  }

  __device__ void store(const Args& a, int64_t row, uint32_t channel, int32_t terms) {
    if (a.mode == PCOPS_ROWS_MEAN) {
      if (channel == 0 && a.record) a.record[row] = terms;
#pragma unroll
      for (int j = 0; j < N && terms > 1; j++) {
        if constexpr (std::is_integral_v<T>) {
          this->values[j] = floored_mean(this->values[j], terms);
        } else {
          this->values[j] /= terms;
        }
      }
    }
    store_pack<T, kAligned>(a.out, row * a.channels + channel, this->values);
  }
};

// The sum of the terms that won their channel.
template <typename T, int N>
struct SumOfWinners : Sum<T, N> {
  static constexpr int kResidentBlocks = 4;
  struct Loaded {
    Pack<T, N> pack;
    Pack<int32_t, N> winners;
  };

  static __device__ Loaded load(const Args& a, row_term term, uint32_t channel) {
    return {Sum<T, N>::row_of(a, term, channel),
            pack_at<int32_t, N>(a.record, place_of(a, term, channel))};
  }

  __device__ void add(const Args&, row_term term, const Loaded& loaded) {
#pragma unroll
    for (int j = 0; j < N; j++) {
      if (loaded.winners.at[j] == term.entry)
        this->values[j] += static_cast<Real<T>>(loaded.pack.at[j]);
    }
  }
};

// The largest of some terms, and its entry. For a minimum they are mirrored, and then back.
template <typename T, int N>
struct Extreme : Values<T, N> {
  using Wide = typename Values<T, N>::Wide;
  using Loaded = Pack<T, N>;

  int32_t winners[N];

  __device__ Extreme() {
#pragma unroll
    for (int j = 0; j < N; j++) winners[j] = -1;
  }

  static __device__ Wide mirrored(const Args& a, Wide value) {
    if constexpr (std::is_integral_v<T>) {
      return a.mode == PCOPS_ROWS_MIN ? ~value : value;
    } else {
      return a.mode == PCOPS_ROWS_MIN ? -value : value;
    }
  }

  static __device__ Loaded load(const Args& a, row_term term, uint32_t channel) {
    return Extreme::row_of(a, term, channel);
  }

  __device__ void compete(int j, Wide value, int32_t entry) {
    const Wide best = this->values[j];
    const bool wins = (winners[j] < 0) | (!(value <= best) & (best == best));
    this->values[j] = wins ? value : best;
    winners[j] = wins ? entry : winners[j];
  }

  __device__ void add(const Args& a, row_term term, const Loaded& pack) {
#pragma unroll
    for (int j = 0; j < N; j++) compete(j, mirrored(a, static_cast<Wide>(pack.at[j])), term.entry);
  }

  __device__ void merge(const Extreme later) {
#pragma unroll
    for (int j = 0; j < N; j++) compete(j, later.values[j], later.winners[j]);
  }

  __device__ void store(const Args& a, int64_t row, uint32_t channel, int32_t terms) {
#pragma unroll
    for (int j = 0; j < N; j++) this->values[j] = terms > 0 ? mirrored(a, this->values[j]) : 0;
    store_pack<T>(a.out, row * a.channels + channel, this->values);
    if (a.record) store_pack<int32_t>(a.record, row * a.channels + channel, winners);
  }
};

// A bit for each of `count` entries, `stride` apart, that is not -1.
template <typename Index>
__device__ uint32_t present(const Index* entry, int64_t stride, int count) {
  uint32_t bits = 0;
#pragma unroll 8
  for (int k = 0; k < count; k++) bits |= uint32_t{entry[k * stride] != -1} << k;
  return bits;
}

// Most of a kernel map is empty, so a thread first finds the entries that are not.
template <typename Total>
__global__ void __launch_bounds__(kThreads) gather(const Args a, pcops_fault_flag fault) {
  own_pack(a.rows_out, pack_count<Total::N>(a.channels), [&](int64_t row, int64_t pack) {
    const int64_t channel = first_channel<Total::N>(pack, a.channels),
                  stride = a.row_major ? 1 : a.rows_out;
    Total total;
    int32_t count = 0;
    for (int64_t first = 0; first < a.depth; first += 32) {
      const int64_t at = entry_of(&a, first, row);
      const int depth = static_cast<int>(pcops_min(a.depth - first, 32));
      uint32_t left = a.table.dtype == PCOPS_I64
                          ? present(static_cast<const int64_t*>(a.table.data) + at, stride, depth)
                          : present(static_cast<const int32_t*>(a.table.data) + at, stride, depth);
      while (left != 0) {
        row_term terms[4];
#pragma unroll
        for (int u = 0; u < 4; u++) {
          terms[u] = {-1, 0};
          if (left == 0) continue;
          const int k = __ffs(left) - 1;
          left &= left - 1;
          terms[u] =
              gathered_term(&a, first + k, row, pcops_index_at(a.table, at + k * stride), fault);
          count += terms[u].source >= 0;
        }
        take(total, a, terms, channel);
      }
    }
    total.store(a, row, channel, count);
  });
}

// Sums through a table whose rows are adjacent and mostly full: interpolation, and at depth 1 the
// gradient of a segment. It needs few registers, so that many threads are resident.
template <typename Total, int kCount>
__global__ void __launch_bounds__(kThreads) gather_adjacent(const Args a, pcops_fault_flag fault) {
  own_pack(a.rows_out, pack_count<Total::N>(a.channels), [&](int64_t row, int64_t pack) {
    const uint32_t channel = first_channel<Total::N>(pack, a.channels);
    const int32_t depth = kCount == 1 ? 1 : a.depth, end = (row + 1) * depth;
    Total total;
    bool bad = false;
#pragma unroll 1
    for (int32_t left = depth; left > 0; left -= kCount) {
      int64_t indices[kCount];
      row_term terms[kCount];
      const auto load = [&](const auto* table) {
#pragma unroll
        for (int u = 0; u < kCount; u++) indices[u] = u < left ? table[end - left + u] : -1;
      };
      a.table.dtype == PCOPS_I64 ? load(static_cast<const int64_t*>(a.table.data))
                                 : load(static_cast<const int32_t*>(a.table.data));
#pragma unroll
      for (int u = 0; u < kCount; u++) {
        const bool inside = static_cast<uint64_t>(indices[u]) < static_cast<uint64_t>(a.rows_in);
        bad |= !inside && indices[u] != -1;
        terms[u] = {inside ? static_cast<int32_t>(indices[u]) : -1, end - max(left - u, 1)};
      }
      take(total, a, terms, channel);
    }
    store_pack<typename Total::T, Total::kAligned>(a.out, row * a.channels + channel, total.values);
    if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
  });
}

template <typename Total>
pcops_status reduce(pcops_context* ctx, const Args& a, const Segments& list) {
  if (a.scatter) return reduce_segments<Total>(ctx, a, list);
  auto kernel = gather<Total>;
  using Plain = Sum<typename Total::T, Total::N, Total::kAligned>;
  if constexpr (std::is_base_of_v<Plain, Total>) {
    if (a.depth == 1 && a.mode != PCOPS_ROWS_MEAN && a.mode != PCOPS_ROWS_MAX_REVERSED)
      kernel = gather_adjacent<Total, 1>;
  }
  if constexpr (std::is_same_v<Plain, Total>) {
    if (a.depth > 1 && a.row_major && a.mode == PCOPS_ROWS_SUM) kernel = gather_adjacent<Total, 4>;
  }
  return launch(ctx, kernel, shape_for(a.rows_out, pack_count<Total::N>(a.channels)), a,
                ctx->fault);
}

// A sum in any order reads each row once, and needs no sort. Hopper adds four floats at a time.
__global__ void __launch_bounds__(kThreads) add_atomically(const Args a, pcops_fault_flag fault) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const uint32_t packs = a.channels / 4;
  own_pack(a.rows_in, packs, [&](int64_t row, uint32_t pack) {
    const float4 x = __ldcs(static_cast<const float4*>(a.in) + row * packs + pack);
    for (int64_t entry = row * a.depth; entry < (row + 1) * a.depth; entry++) {
      const int64_t target = pcops_checked_index(pcops_index_at(a.table, entry), a.rows_out, fault);
      const float w = static_cast<const float*>(a.weights)[entry];
      if (target < 0) continue;
      atomicAdd(static_cast<float4*>(a.out) + target * packs + pack,
                float4{w * x.x, w * x.y, w * x.z, w * x.w});
    }
  });
#endif
}

bool can_run(pcops_kernel kernel, const Args& a, const DeviceInfo& device) {
  const bool interpolates = a.mode == PCOPS_ROWS_SUM && a.row_major && a.table.data && a.weights;
  const bool packed =
      a.dtype == PCOPS_F32 && a.channels % 4 == 0 && aligned(a.in, 16) && aligned(a.out, 16);
  return kernel == CUDA_SCATTER_ROWS_SORTED ||
         (a.unordered && interpolates && packed && device.wgmma);
}

// Atomics queue up where many terms meet.
pcops_kernel fastest(const Args& a, const DeviceInfo& device) {
  constexpr int64_t kMostTermsPerRow = 64;
  const bool spread = a.rows_in * a.depth <= kMostTermsPerRow * a.rows_out;
  return spread && can_run(CUDA_SCATTER_ROWS_ATOMICS, a, device) ? CUDA_SCATTER_ROWS_ATOMICS
                                                                 : CUDA_SCATTER_ROWS_SORTED;
}

}  // namespace

extern "C" pcops_status pcops_reduce_rows_cuda(pcops_context* ctx, const Args* a) {
  if (a->scatter) {
    const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, *a, device_info(ctx));
    pcops_note_kernel(kernel);
    if (kernel == CUDA_SCATTER_ROWS_ATOMICS) {
      PCOPS_TRY(fill_bytes(ctx, a->out, 0, a->rows_out * a->channels * sizeof(float)));
      return launch(ctx, add_atomically, shape_for(a->rows_in, a->channels / 4), *a, ctx->fault);
    }
  }
  Segments list = {};
  if (a->scatter) PCOPS_TRY(list_segments(ctx, grouping_of(a), &list));
  if (a->dtype == PCOPS_I64) {
    return is_extreme(a) ? reduce_segments<Extreme<int64_t, 1>>(ctx, *a, list)
                         : reduce_segments<Sum<int64_t, 1>>(ctx, *a, list);
  }
  return with_packs(ctx, a->dtype, a->channels, {a->in, a->out, a->record},
                    [&](auto element, auto width) {
                      using T = decltype(element);
                      constexpr int N = decltype(width)::value;
                      if (is_extreme(a)) return reduce<Extreme<T, N>>(ctx, *a, list);
                      if (follows_winners(a)) return reduce<SumOfWinners<T, N>>(ctx, *a, list);
                      // Coordinates beside features make the channels odd, which must not cost a
                      // thread each.
                      if (N == 1 && a->channels >= 8)
                        return reduce<Sum<T, 4, false>>(ctx, *a, list);
                      return reduce<Sum<T, N>>(ctx, *a, list);
                    });
}

}  // namespace pcops::rows
