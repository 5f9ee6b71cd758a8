// A thread owns a few channels of one output row, and takes its terms in the table's order.
#include "common/reduce_rows.h"
#include "cuda/runtime.cuh"
#include "cuda/sort.cuh"

namespace pcops {
namespace {

using Args = pcops_reduce_rows_args;

constexpr int kThreads = 256;
// Aligned runs of sorted entries that share a row are reduced ahead, in parallel, so that a row
// with very many terms does not fall to one thread. A run of one level is made of runs of the one
// below.
constexpr int kLevels = 3;
__host__ __device__ constexpr int run_length(int level) { return 64 << (4 * level); }

// When scattering: the entries sorted by output row, and where each row's begin.
struct Sorted {
  const uint32_t* rows;
  const int32_t* entries;
  const int32_t* starts;
  int64_t first_run[kLevels + 1];  // of each level, in one array of all the runs
};

template <typename T, int N>
struct Total {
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

  __device__ void take(const Args& a, int32_t entry, int64_t source, int64_t channel) {
    const int64_t at = source * a.channels + channel;
    const auto pack = *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(a.in) + at);
    if (a.mode == PCOPS_ROWS_MAX) {
#pragma unroll
      for (int j = 0; j < N; j++) compete(j, pack.at[j], entry);
    } else if (a.mode == PCOPS_ROWS_MAX_BACKWARD) {
#pragma unroll
      for (int j = 0; j < N; j++) {
        if (a.record[at + j] == entry) values[j] += static_cast<Real<T>>(pack.at[j]);
      }
    } else {
      Real<T> factor = a.weights ? static_cast<const Real<T>*>(a.weights)[entry] : 1;
      if (a.mode == PCOPS_ROWS_MEAN_BACKWARD) factor /= a.record[source];
#pragma unroll
      for (int j = 0; j < N; j++) values[j] += factor * static_cast<Real<T>>(pack.at[j]);
    }
  }

  __device__ void take_sorted(const Args& a, const Sorted& sorted, int64_t i, int64_t channel) {
    const int32_t entry = sorted.entries[i];
    take(a, entry, static_cast<uint32_t>(entry) % static_cast<uint32_t>(a.rows_in), channel);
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

  __device__ void store(const Args& a, int64_t at, int32_t terms) const {
    const Real<T> divisor = a.mode == PCOPS_ROWS_MEAN && terms > 0 ? terms : 1;
    Pack<T, N> pack;
#pragma unroll
    for (int j = 0; j < N; j++) {
      pack.at[j] = static_cast<T>(divisor == 1 ? values[j] : values[j] / divisor);
      if (a.mode == PCOPS_ROWS_MAX) a.record[at + j] = winners[j];
    }
    *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(a.out) + at) = pack;
  }
};

// Entries that link nothing get the key `rows_out`, and sort to the end.
__global__ void __launch_bounds__(kThreads)
    key_entries(const Args a, pcops_fault_flag fault, uint32_t* rows, int32_t* entries) {
  for (int64_t e = thread_index(); e < a.depth * a.rows_in; e += thread_count()) {
    const int64_t row = linked_row(&a, e, fault);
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
    int length = 1;
    int64_t run = 0;
#pragma unroll
    for (int level = 0; level < kLevels; level++) {
      if (level < levels && t % run_length(level) == 0 && end - t >= run_length(level)) {
        length = run_length(level);
        run = sorted.first_run[level] + t / run_length(level);
      }
    }
    if (length == 1) {
      total.take_sorted(a, sorted, t, pack * N);
    } else {
      total.merge(a, ahead[run * (a.channels / N) + pack]);
    }
    t += length;
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    reduce_runs(const Args a, const Sorted sorted, int level, const Total<T, N>* ahead,
                Total<T, N>* found) {
  const int64_t packs = a.channels / N, length = run_length(level);
  for (int64_t i = thread_index(); i < a.depth * a.rows_in / length * packs; i += thread_count()) {
    const int64_t first = i / packs * length;
    const uint32_t row = sorted.rows[first];
    if (row == a.rows_out || row != sorted.rows[first + length - 1]) continue;
    Total<T, N> total;
    total.clear();
    take_range(total, a, sorted, ahead, level, first, first + length, i % packs);
    found[i] = total;
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    reduce(const Args a, pcops_fault_flag fault, const Sorted sorted, const Total<T, N>* ahead) {
  const int64_t packs = a.channels / N;
  for (int64_t i = thread_index(); i < a.rows_out * packs; i += thread_count()) {
    const int64_t row = i / packs, pack = i - row * packs;
    Total<T, N> total;
    total.clear();
    int32_t terms = 0;
    if (a.scatter) {
      const int32_t begin = sorted.starts[row], end = sorted.starts[row + 1];
      take_range(total, a, sorted, ahead, kLevels, begin, end, pack);
      terms = end - begin;
    } else {
#pragma unroll 2
      for (int64_t entry = row; entry < a.depth * a.rows_out; entry += a.rows_out) {
        const int64_t source = linked_row(&a, entry, fault);
        if (source < 0) continue;
        total.take(a, static_cast<int32_t>(entry), source, pack * N);
        terms++;
      }
    }
    total.store(a, i * N, terms);
    if (a.mode == PCOPS_ROWS_MEAN && pack == 0) a.record[row] = terms;
  }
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
  Total<T, N>* ahead = nullptr;
  if (sorted.first_run[kLevels] > 0) PCOPS_SCRATCH(ctx, ahead, sorted.first_run[kLevels] * packs);
  for (int level = 0; level < kLevels; level++) {
    const int64_t first = sorted.first_run[level], runs = sorted.first_run[level + 1] - first;
    if (runs == 0) break;
    PCOPS_TRY(launch(ctx, reduce_runs<T, N>, {blocks_for(runs * packs, 64), 64}, a, sorted, level,
                     ahead, ahead + first * packs));
  }
  return launch(ctx, reduce<T, N>, {blocks_for(a.rows_out * packs, kThreads), kThreads}, a,
                ctx->fault, sorted, ahead);
}

}  // namespace

extern "C" pcops_status pcops_reduce_rows_cuda(pcops_context* ctx, const Args* a) {
  Sorted sorted = {};
  if (a->scatter) PCOPS_TRY(sort_entries(ctx, *a, &sorted));
  return with_floating(ctx, a->dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kPack = 16 / sizeof(T);
    const bool packed = a->channels % kPack == 0 && aligned(a->in, 16) && aligned(a->out, 16);
    return packed ? launch_reduce<T, kPack>(ctx, *a, sorted) : launch_reduce<T, 1>(ctx, *a, sorted);
  });
}

}  // namespace pcops
