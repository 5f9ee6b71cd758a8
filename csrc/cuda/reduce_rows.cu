// A thread owns a few channels of one output row, and takes its terms in the table's order.
#include "common/reduce_rows.h"

#include <algorithm>

#include "cuda/runtime.cuh"
#include "cuda/sort.cuh"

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
struct Sorted {
  const uint32_t* rows;
  const int32_t* entries;
  const int32_t* starts;
  int64_t first_run[kLevels + 1];  // of each level, in one array of all the runs
};

template <typename T, int N>
struct alignas(N > 1 ? 16 : sizeof(Real<T>)) Total {
  using Winners = Pack<int32_t, N>;

  Real<T> values[N];
  int32_t winners[N];

  __device__ void clear() {
#pragma unroll
    for (int j = 0; j < N; j++) values[j] = 0, winners[j] = -1;
  }

  __device__ void compete(int j, Real<T> value, int32_t entry) {
    if (winners[j] < 0 || (!(value <= values[j]) && !isnan(values[j]))) {
      values[j] = value;
      winners[j] = entry;
    }
  }

  __device__ void add(const Args& a, row_term term, const Pack<T, N>& pack, int64_t channel) {
    if (a.mode == PCOPS_ROWS_MAX) {
#pragma unroll
      for (int j = 0; j < N; j++) compete(j, pack.at[j], term.entry);
    } else if (a.mode >= PCOPS_ROWS_MAX_BACKWARD) {
      const auto won =
          *reinterpret_cast<const Winners*>(a.record + term.source * a.channels + channel);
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

  // Returns how many of the terms exist.
  __device__ int take(const Args& a, const row_term (&terms)[kInFlight], int64_t channel) {
    const T* in = static_cast<const T*>(a.in) + channel;
    Pack<T, N> packs[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; u++) {
      if (terms[u].source < 0) continue;
      packs[u] = *reinterpret_cast<const Pack<T, N>*>(in + terms[u].source * a.channels);
    }
    int count = 0;
#pragma unroll
    for (int u = 0; u < kInFlight; u++) {
      if (terms[u].source >= 0) add(a, terms[u], packs[u], channel), count++;
    }
    return count;
  }

  __device__ void take_sorted(const Args& a, const int32_t* entries, int count, int64_t channel) {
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
      take(a, terms, channel);
    }
  }

  __device__ void merge(const Args& a, const Total& later) {
#pragma unroll
    for (int j = 0; j < N; j++) {
      if (a.mode == PCOPS_ROWS_MAX) {
        compete(j, later.values[j], later.winners[j]);
      } else {
        values[j] += later.values[j];
      }
    }
  }

  __device__ void store(const Args& a, int64_t row, int64_t channel, int32_t terms) const {
    const int64_t at = row * a.channels + channel;
    const bool divide = a.mode == PCOPS_ROWS_MEAN && terms > 1;
    Pack<T, N> pack;
    Winners won;
#pragma unroll
    for (int j = 0; j < N; j++) {
      pack.at[j] = static_cast<T>(divide ? values[j] / terms : values[j]);
      won.at[j] = winners[j];
    }
    *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(a.out) + at) = pack;
    if (a.mode == PCOPS_ROWS_MAX) *reinterpret_cast<Winners*>(a.record + at) = won;
    if (a.mode == PCOPS_ROWS_MEAN && channel == 0) a.record[row] = terms;
  }
};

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

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) gather(const Args a, pcops_fault_flag fault) {
  each_pack(a.rows_out, a.channels / N, [&](int64_t row, int64_t pack) {
    Total<T, N> total;
    total.clear();
    int32_t count = 0;
#pragma unroll 1
    for (int64_t first = 0; first < a.depth; first += kInFlight) {
      int64_t indices[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; u++) {
        indices[u] =
            first + u < a.depth ? pcops_index_at(a.table, (first + u) * a.rows_out + row) : -1;
      }
      row_term terms[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; u++)
        terms[u] = gathered_term(&a, first + u, row, indices[u], fault);
      count += total.take(a, terms, pack * N);
    }
    total.store(a, row, pack * N, count);
  });
}

// Entries that link nothing get the key `rows_out`, and sort to the end.
__global__ void __launch_bounds__(kThreads)
    key_entries(const Args a, pcops_fault_flag fault, uint32_t* rows, int32_t* entries) {
  for (int64_t e = thread_index(); e < a.depth * a.rows_in; e += thread_count()) {
    const int64_t row = target_row(&a, e, fault);
    rows[e] = static_cast<uint32_t>(row < 0 ? a.rows_out : row);
    entries[e] = static_cast<int32_t>(e);
  }
}

__global__ void __launch_bounds__(kThreads)
    find_starts(const uint32_t* rows, int64_t entries, int64_t rows_out, int32_t* starts) {
  for (int64_t row = thread_index(); row <= rows_out; row += thread_count()) {
    int64_t low = 0, high = entries;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (rows[middle] < row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    starts[row] = static_cast<int32_t>(low);
  }
}

// Reduces the sorted entries [begin, end) of one row, using the runs of the lowest `levels` levels.
template <typename T, int N>
__device__ void take_range(Total<T, N>& total, const Args& a, const Sorted& sorted,
                           const Total<T, N>* ahead, int levels, int32_t begin, int32_t end,
                           int64_t pack) {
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
      total.take_sorted(a, sorted.entries + t, count, pack * N);
    } else {
#pragma unroll 2
      for (int i = 0; i < count; i++) total.merge(a, ahead[(run + i) * (a.channels / N) + pack]);
    }
    t += count << shift;
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    reduce_runs(const Args a, const Sorted sorted, int level, const Total<T, N>* ahead,
                Total<T, N>* found) {
  const int64_t packs = a.channels / N, length = run_length(level);
  each_pack(a.depth * a.rows_in >> run_shift(level), packs, [&](int64_t run, int64_t pack) {
    const int64_t first = run * length;
    const uint32_t row = sorted.rows[first];
    if (row == a.rows_out || row != sorted.rows[first + length - 1]) return;
    Total<T, N> total;
    total.clear();
    take_range(total, a, sorted, ahead, level, first, first + length, pack);
    found[run * packs + pack] = total;
  });
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    reduce_sorted(const Args a, const Sorted sorted, const Total<T, N>* ahead) {
  each_pack(a.rows_out, a.channels / N, [&](int64_t row, int64_t pack) {
    const int32_t begin = sorted.starts[row], end = sorted.starts[row + 1];
    Total<T, N> total;
    total.clear();
    take_range(total, a, sorted, ahead, kLevels, begin, end, pack);
    total.store(a, row, pack * N, end - begin);
  });
}

pcops_status sort_entries(pcops_context* ctx, const Args& a, Sorted* sorted) {
  const int64_t count = a.depth * a.rows_in, padded = pcops_round_up(count, 64);
  int32_t* entries;
  PCOPS_SCRATCH(ctx, entries, 4 * padded + a.rows_out + 1);
  int32_t *sorted_entries = entries + padded, *starts = entries + 4 * padded;
  auto* rows = reinterpret_cast<uint32_t*>(entries + 2 * padded);
  uint32_t* sorted_rows = rows + padded;
  *sorted = {sorted_rows, sorted_entries, starts, {}};
  for (int level = 0; level < kLevels; level++) {
    sorted->first_run[level + 1] = sorted->first_run[level] + count / run_length(level);
  }
  if (count > 0) {
    PCOPS_TRY(launch(ctx, key_entries, {blocks_for(count, kThreads), kThreads}, a, ctx->fault, rows,
                     entries));
    const int bits = 64 - __builtin_clzll(a.rows_out | 1);
    PCOPS_TRY(sort_pairs(ctx, rows, entries, sorted_rows, sorted_entries, count, 0, bits));
  }
  return launch(ctx, find_starts, {blocks_for(a.rows_out + 1, kThreads), kThreads}, sorted_rows,
                count, a.rows_out, starts);
}

template <typename T, int N>
pcops_status launch_reduce(pcops_context* ctx, const Args& a, const Sorted& sorted) {
  const int64_t packs = a.channels / N;
  const Shape shape = shape_for(a.rows_out, packs, kThreads);
  if (!a.scatter) return launch(ctx, gather<T, N>, shape, a, ctx->fault);
  Total<T, N>* ahead = nullptr;
  if (sorted.first_run[kLevels] > 0) PCOPS_SCRATCH(ctx, ahead, sorted.first_run[kLevels] * packs);
  for (int level = 0; level < kLevels; level++) {
    const int64_t first = sorted.first_run[level], runs = sorted.first_run[level + 1] - first;
    if (runs == 0) break;
    PCOPS_TRY(launch(ctx, reduce_runs<T, N>, shape_for(runs, packs, 64), a, sorted, level, ahead,
                     ahead + first * packs));
  }
  return launch(ctx, reduce_sorted<T, N>, shape, a, sorted, ahead);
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
    return packed ? launch_reduce<T, kPack>(ctx, *a, sorted) : launch_reduce<T, 1>(ctx, *a, sorted);
  });
}

}  // namespace pcops
