#include "cuda/scatter.cuh"

namespace pcops::scatter {
namespace {

// An entry is `destination << kTileBits | column within the tile`.
constexpr uint32_t kNoEntry = ~0U;
using Entries = Pack<uint32_t, kRun>;

template <typename R>
struct Tiles {
  int columns, count;  // in a tile, and in a cloud
  Entries* entries;    // (batch, count, kThreads)
  Pack<R, kRun>* weights;
};

// A bitonic network over the block, in which thread t holds places kRun * t and on.
__device__ __forceinline__ void sort_entries(Entries& mine) {
  __shared__ Entries exchange[2][kThreads];
  int side = 0;
#pragma unroll
  for (int size = 2; size <= kTile; size *= 2) {
#pragma unroll
    for (int stride = size / 2; stride > 0; stride /= 2) {
      const int distance = stride / kRun;
      Entries other;
      if (distance >= 32) {
        exchange[side][threadIdx.x] = mine;
        __syncthreads();
        other = exchange[side][threadIdx.x ^ distance];
        side ^= 1;
      } else {
#pragma unroll
        for (int i = 0; i < kRun; i++) {
          other.at[i] = distance > 0 ? __shfl_xor_sync(kFullWarp, mine.at[i], distance)
                                     : mine.at[(i ^ stride) % kRun];
        }
      }
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        const int place = threadIdx.x * kRun + i;
        const bool lower = ((place & stride) == 0) == ((place & size) == 0);
        mine.at[i] = lower ? min(mine.at[i], other.at[i]) : max(mine.at[i], other.at[i]);
      }
    }
  }
}

template <typename R>
__global__ void __launch_bounds__(kThreads)
    sort_tiles(const pcops_gather_args a, const Tiles<R> tiles, const pcops_fault_flag fault) {
  const int64_t b = blockIdx.x / tiles.count, column = blockIdx.x % tiles.count * tiles.columns;
  const auto k = static_cast<uint32_t>(a.neighbors);
  const int64_t first = (b * a.columns + column) * k;
  const int64_t count = pcops_min(tiles.columns, a.columns - column) * k;
  int64_t raw[kRun];
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    const int place = i * kThreads + threadIdx.x;
    raw[i] = place < count ? pcops_index_at(a.idx, first + place) : -1;
  }
  Entries entries;
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    const auto index = static_cast<int>(pcops_checked_index(raw[i], a.points, fault));
    entries.at[i] =
        index < 0 ? kNoEntry : uint32_t(index) << kTileBits | (i * kThreads + threadIdx.x);
  }
  sort_entries(entries);
  if (a.weight != nullptr) {
    Pack<R, kRun> weights = {};
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      if (entries.at[i] == kNoEntry) continue;
      const uint32_t place = entries.at[i] % kTile;
      weights.at[i] = static_cast<const R*>(a.weight)[first + place];
      entries.at[i] += place / k - place;
    }
    tiles.weights[thread_index()] = weights;
  }
  tiles.entries[thread_index()] = entries;
}

// The next tile is loaded into registers while this one is summed.
template <typename T, bool kWeighted, int kRun>
__global__ void __launch_bounds__(kTile / kRun, 2)
    sum_tiles(const pcops_gather_args a, const Windows windows, const Tiles<Real<T>> tiles) {
  using Term = Sum<Real<T>>;
  constexpr int kThreads = kTile / kRun;
  using Entries = Pack<uint32_t, kRun>;
  const Window<T, kRun> window(a, windows, blockIdx.x);
  Term* staged = window.sums() + windows.length;
  const T* grad = static_cast<const T*>(a.grad) + window.row * a.columns + threadIdx.x;
  const int64_t sorted = window.b * tiles.count * kThreads + threadIdx.x;

  Pack<T, kChannels<T>> columns[kRun] = {};
  const auto load_columns = [&](int tile) {
    const int first = tile * tiles.columns;
    const int count = min(tiles.columns, static_cast<int>(a.columns) - first);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      if (i * kThreads + static_cast<int>(threadIdx.x) >= count) break;
      columns[i] =
          read_column<kChannels<T>>(grad + first + i * kThreads, a.columns, window.channels);
    }
  };
  Entries entries;
  Pack<Real<T>, kRun> weights;
  const auto load_entries = [&](int tile) {
    entries = reinterpret_cast<const Entries*>(tiles.entries)[sorted + int64_t{tile} * kThreads];
    if (kWeighted)
      weights = reinterpret_cast<const Pack<Real<T>, kRun>*>(
          tiles.weights)[sorted + int64_t{tile} * kThreads];
  };

  load_columns(0);
  load_entries(0);
  window.open(a);
  for (int tile = 1; tile <= tiles.count; tile++) {
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      const int column = i * kThreads + threadIdx.x;
      if (column < tiles.columns) staged[column] = Term::of(columns[i]);
    }
    if (tile < tiles.count) load_columns(tile);
    __syncthreads();
    int keys[kRun];
    Term terms[kRun] = {};
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      keys[i] = static_cast<int>(entries.at[i] >> kTileBits) - window.first;
      if (window.holds(keys[i])) terms[i] = staged[entries.at[i] % kTile];
      if (kWeighted) terms[i] *= weights.at[i];
    }
    if (tile < tiles.count) load_entries(tile);
    window.add(keys, terms);
  }
  __syncthreads();
  window.store(a);
}

Windows even_windows(const pcops_gather_args& a) {
  const int64_t count = pcops_ceil_div(a.points, knob("S_WINDOW", kMaxWindow));
  return cut_points(a, pcops_round_up(pcops_ceil_div(a.points, count), 32));
}

template <typename T>
pcops_status sort_and_sum(pcops_context* ctx, const pcops_gather_args& a) {
  using R = Real<T>;
  const bool weighted = a.weight != nullptr;
  Tiles<R> tiles{};
  tiles.columns = static_cast<int>(pcops_min(kTile / a.neighbors / 8 * 8, a.columns));
  tiles.count = static_cast<int>(pcops_ceil_div(a.columns, tiles.columns));
  const int64_t sorts = a.batch * tiles.count;
  PCOPS_SCRATCH(ctx, tiles.entries, sorts * kThreads * (weighted ? 1 + sizeof(R) / 4 : 1));
  tiles.weights = reinterpret_cast<Pack<R, kRun>*>(tiles.entries + sorts * kThreads);
  PCOPS_TRY(launch(ctx, sort_tiles<R>, {blocks_for(sorts, 1), kThreads}, a, tiles, ctx->fault));

  const Windows windows = even_windows(a);
  const size_t shared = (windows.length + tiles.columns) * sizeof(Sum<R>);
  if constexpr (std::is_same_v<T, float>)
    if (knob("S_RUN", 8) == 4)
      return launch(ctx, weighted ? sum_tiles<T, true, 4> : sum_tiles<T, false, 4>,
                    {blocks_for(windows.blocks(a.batch), 1), kThreads, shared}, a, windows, tiles);
  return launch(ctx, weighted ? sum_tiles<T, true, 8> : sum_tiles<T, false, 8>,
                {blocks_for(windows.blocks(a.batch), 1), 256, shared}, a, windows, tiles);
}

}  // namespace

bool fits_tiles(const pcops_gather_args& a) {
  return a.points <= kNoEntry >> kTileBits && a.neighbors <= kTile / 8 &&
         even_windows(a).blocks(a.batch) < 1 << 30 && a.batch * a.columns * a.neighbors < 1LL << 38;
}

pcops_status by_tiles(pcops_context* ctx, const pcops_gather_args& a) {
  return with_floating(ctx, a.dtype,
                       [&](auto element) { return sort_and_sum<decltype(element)>(ctx, a); });
}

}  // namespace pcops::scatter
