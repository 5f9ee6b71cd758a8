// Row reductions. A thread owns a few channels of one output row, and takes its terms in the
// table's order.
#include "common/rows/reduce.h"

#include <algorithm>

#include "cuda/base/invert_index.cuh"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

using Args = pcops_reduce_rows_args;

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // terms whose loads overlap
// Aligned runs of sorted entries that share a row are reduced ahead, in parallel, so that a row
// with very many terms does not fall to one thread. A run of one level is made of runs of the one
// below.
constexpr int kLevels = 3;
__host__ __device__ constexpr int run_shift(int level) { return 5 + 4 * level; }
__host__ __device__ constexpr int run_length(int level) { return 1 << run_shift(level); }

// When scattering: the entries sorted by output row, and where each row's begin.
struct Sorted : InverseIndex {
  int64_t first_run[kLevels + 1];  // of each level, in one array of all the runs
};

template <typename T, int N>
__device__ Pack<T, N> pack_at(const void* data, int64_t at) {
  return *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(data) + at);
}

template <typename T, typename From, int N>
__device__ void store_pack(void* data, int64_t at, const From (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int j = 0; j < N; j++) pack.at[j] = static_cast<T>(values[j]);
  *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(data) + at) = pack;
}

// The sum of some terms, for N channels.
template <typename Element, int kWidth>
struct alignas(kWidth > 1 ? 16 : sizeof(Real<Element>)) Sum {
  using T = Element;
  static constexpr int N = kWidth;

  Real<T> values[N] = {};

  __device__ void add(const Args& a, row_term term, const Pack<T, N>& pack, int64_t channel) {
    if (a.mode >= PCOPS_ROWS_MAX_BACKWARD) {
      const auto won = pack_at<int32_t, N>(a.record, term.source * a.channels + channel);
#pragma unroll
      for (int j = 0; j < N; j++) {
        if (won.at[j] == term.entry) values[j] += static_cast<Real<T>>(pack.at[j]);
      }
    } else {
      Real<T> factor = a.weights ? static_cast<const Real<T>*>(a.weights)[term.entry] : 1;
      if (a.mode == PCOPS_ROWS_MEAN_BACKWARD) factor /= a.record[term.source];
#pragma unroll
      for (int j = 0; j < N; j++) values[j] += factor * static_cast<Real<T>>(pack.at[j]);
    }
  }

  __device__ void merge(const Sum later) {
#pragma unroll
    for (int j = 0; j < N; j++) values[j] += later.values[j];
  }

  __device__ void store(const Args& a, int64_t row, int64_t channel, int32_t terms) {
    if (a.mode == PCOPS_ROWS_MEAN) {
      if (channel == 0) a.record[row] = terms;
#pragma unroll
      for (int j = 0; j < N && terms > 1; j++) values[j] /= terms;
    }
    store_pack<T>(a.out, row * a.channels + channel, values);
  }
};

// The largest of some terms, and its entry.
template <typename Element, int kWidth>
struct alignas(kWidth > 1 ? 16 : sizeof(Real<Element>)) Largest {
  using T = Element;
  static constexpr int N = kWidth;

  Real<T> values[N] = {};
  int32_t winners[N];

  __device__ Largest() {
#pragma unroll
    for (int j = 0; j < N; j++) winners[j] = -1;
  }

  __device__ void compete(int j, Real<T> value, int32_t entry) {
    const bool wins = (winners[j] < 0) | (!(value <= values[j]) & !isnan(values[j]));
    values[j] = wins ? value : values[j];
    winners[j] = wins ? entry : winners[j];
  }

  __device__ void add(const Args&, row_term term, const Pack<T, N>& pack, int64_t) {
#pragma unroll
    for (int j = 0; j < N; j++) compete(j, pack.at[j], term.entry);
  }

  __device__ void merge(const Largest later) {
#pragma unroll
    for (int j = 0; j < N; j++) compete(j, later.values[j], later.winners[j]);
  }

  __device__ void store(const Args& a, int64_t row, int64_t channel, int32_t) {
    store_pack<T>(a.out, row * a.channels + channel, values);
    store_pack<int32_t>(a.record, row * a.channels + channel, winners);
  }
};

// Adds those of the terms that exist.
template <typename Total>
__device__ void take(Total& total, const Args& a, const row_term (&terms)[kInFlight],
                     int64_t channel) {
  using T = typename Total::T;
  Pack<T, Total::N> packs[kInFlight];
#pragma unroll
  for (int u = 0; u < kInFlight; u++) {
    if (terms[u].source < 0) continue;
    packs[u] = pack_at<T, Total::N>(a.in, terms[u].source * a.channels + channel);
  }
#pragma unroll
  for (int u = 0; u < kInFlight; u++) {
    if (terms[u].source >= 0) total.add(a, terms[u], packs[u], channel);
  }
}

// A block is (packs, items), and a grid's y covers the packs of very wide rows.
Shape shape_for(int64_t items, int64_t packs, int threads) {
  const unsigned across = blocks_for(packs, blocks_for(packs, threads)), down = threads / across;
  return {{blocks_for(items, down), std::min(blocks_for(packs, across), 65535U)}, {across, down}};
}

// Calls `visit(item, pack)` for this thread's share of a grid made by `shape_for`.
template <typename Visit>
__device__ void each_pack(int64_t items, int64_t packs, Visit visit) {
  for (int64_t item = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; item < items;
       item += int64_t{gridDim.x} * blockDim.y) {
    for (int64_t pack = blockIdx.y * blockDim.x + threadIdx.x; pack < packs;
         pack += gridDim.y * blockDim.x) {
      visit(item, pack);
    }
  }
}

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
  each_pack(a.rows_out, a.channels / Total::N, [&](int64_t row, int64_t pack) {
    Total total;
    int32_t count = 0;
    for (int64_t first = 0; first < a.depth; first += 32) {
      const int64_t at = first * a.rows_out + row;
      const int depth = static_cast<int>(pcops_min(a.depth - first, 32));
      uint32_t left =
          a.table.dtype == PCOPS_I64
              ? present(static_cast<const int64_t*>(a.table.data) + at, a.rows_out, depth)
              : present(static_cast<const int32_t*>(a.table.data) + at, a.rows_out, depth);
      while (left != 0) {
        row_term terms[kInFlight];
#pragma unroll
        for (int u = 0; u < kInFlight; u++) {
          terms[u] = {-1, 0};
          if (left == 0) continue;
          const int k = __ffs(left) - 1;
          left &= left - 1;
          terms[u] = gathered_term(&a, first + k, row, pcops_index_at(a.table, at + k * a.rows_out),
                                   fault);
          count += terms[u].source >= 0;
        }
        take(total, a, terms, pack * Total::N);
      }
    }
    total.store(a, row, pack * Total::N, count);
  });
}

template <typename Total>
__device__ void take_entries(Total& total, const Args& a, const int32_t* entries, int count,
                             int64_t channel) {
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight) {
    int32_t loaded[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; u++) loaded[u] = entries[min(first + u, count - 1)];
    row_term terms[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; u++) {
      terms[u] = first + u < count ? scattered_term(&a, loaded[u]) : row_term{-1, 0};
    }
    take(total, a, terms, channel);
  }
}

// Reduces the sorted entries [begin, end) of one row, using the runs of the lowest `levels` levels.
template <typename Total>
__device__ void take_range(Total& total, const Args& a, const Sorted& sorted, const Total* ahead,
                           int levels, int32_t begin, int32_t end, int64_t pack) {
  for (int32_t t = begin; t < end;) {
    // The longest run that starts here, and the place where a longer one could.
    int64_t run = -1;
    int shift = 0, next = run_shift(0);
#pragma unroll
    for (int level = 0; level < kLevels; level++) {
      if (level < levels && t % run_length(level) == 0 && end - t >= run_length(level)) {
        shift = run_shift(level), next = run_shift(level + 1);
        run = sorted.first_run[level] + (t >> shift);
      }
    }
    const int count = min(end - t, (1 << next) - (t & ((1 << next) - 1))) >> shift;
    if (run < 0) {
      take_entries(total, a, sorted.order + t, count, pack * Total::N);
    } else {
#pragma unroll 4
      for (int i = 0; i < count; i++)
        total.merge(ahead[(run + i) * (a.channels / Total::N) + pack]);
    }
    t += count << shift;
  }
}

template <typename Total>
__global__ void __launch_bounds__(kThreads)
    reduce_runs(const Args a, const Sorted sorted, int level, const Total* ahead, Total* found) {
  const int64_t packs = a.channels / Total::N, length = run_length(level);
  each_pack(a.depth * a.rows_in >> run_shift(level), packs, [&](int64_t run, int64_t pack) {
    const int64_t first = run * length;
    const uint32_t row = sorted.targets[first];
    if (row == a.rows_out || row != sorted.targets[first + length - 1]) return;
    Total total;
    take_range(total, a, sorted, ahead, level, first, first + length, pack);
    found[run * packs + pack] = total;
  });
}

template <typename Total>
__global__ void __launch_bounds__(kThreads)
    reduce_sorted(const Args a, const Sorted sorted, const Total* ahead) {
  each_pack(a.rows_out, a.channels / Total::N, [&](int64_t row, int64_t pack) {
    const int32_t begin = sorted.starts[row], end = sorted.starts[row + 1];
    Total total;
    take_range(total, a, sorted, ahead, kLevels, begin, end, pack);
    total.store(a, row, pack * Total::N, end - begin);
  });
}

pcops_status sort_entries(pcops_context* ctx, const Args& a, Sorted* sorted) {
  PCOPS_TRY(invert_index(ctx, {a.table, 1, a.depth * a.rows_in, a.rows_out}, true, sorted));
  for (int level = 0; level < kLevels; level++) {
    sorted->first_run[level + 1] = sorted->first_run[level] + sorted->count / run_length(level);
  }
  return PCOPS_OK;
}

template <typename Total>
pcops_status launch_reduce(pcops_context* ctx, const Args& a, const Sorted& sorted) {
  const int64_t packs = a.channels / Total::N;
  const Shape shape = shape_for(a.rows_out, packs, kThreads);
  if (!a.scatter) return launch(ctx, gather<Total>, shape, a, ctx->fault);
  Total* ahead = nullptr;
  if (sorted.first_run[kLevels] > 0)
    PCOPS_TRY_ALLOCATE(ctx, ahead, sorted.first_run[kLevels] * packs);
  for (int level = 0; level < kLevels; level++) {
    const int64_t first = sorted.first_run[level], runs = sorted.first_run[level + 1] - first;
    if (runs == 0) break;
    PCOPS_TRY(launch(ctx, reduce_runs<Total>, shape_for(runs, packs, 64), a, sorted, level, ahead,
                     ahead + first * packs));
  }
  return launch(ctx, reduce_sorted<Total>, shape, a, sorted, ahead);
}

}  // namespace

extern "C" pcops_status pcops_reduce_rows_cuda(pcops_context* ctx, const Args* a) {
  Sorted sorted = {};
  if (a->scatter) PCOPS_TRY(sort_entries(ctx, *a, &sorted));
  return with_floating(ctx, a->dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kPack = 16 / sizeof(T);
    const bool packed = a->channels % kPack == 0 && aligned(a->in, 16) && aligned(a->out, 16) &&
                        aligned(a->record, kPack * sizeof(int32_t));
    const auto reduce =
        a->mode == PCOPS_ROWS_MAX
            ? (packed ? launch_reduce<Largest<T, kPack>> : launch_reduce<Largest<T, 1>>)
            : (packed ? launch_reduce<Sum<T, kPack>> : launch_reduce<Sum<T, 1>>);
    return reduce(ctx, *a, sorted);
  });
}

}  // namespace pcops
