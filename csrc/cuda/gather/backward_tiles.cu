// The features' gradient for small clouds: sorts the indices tile by tile, each within a block.
#include "cuda/gather/backward.cuh"

namespace pcops::scatter {
namespace {

// Sorting wants many threads. Summing wants registers, in which the next tile waits.
constexpr int kSortRun = 4, kSortThreads = kTile / kSortRun;
constexpr int kSumRun = 8, kSumThreads = kTile / kSumRun;

constexpr int kMaxWindow = max_window(kCompilingForAmpere);  // for device code

// An entry is `destination << kTileBits | column within the tile`.
constexpr uint32_t kNoEntry = ~0U;
using Entries = Pack<uint32_t, kSortRun>;

template <typename R>
struct Tiles {
  int columns, count;  // in a tile, and in a cloud
  uint32_t* entries;   // (batch, count, kTile)
  R* weights;          // the same
};

// A bitonic network over the block, in which thread t holds places kSortRun * t and on. Places from
// `count` on hold kNoEntry, and so are in order already.
__device__ __forceinline__ void sort_entries(Entries& mine, int count) {
  __shared__ Entries exchange[2][kSortThreads];
  int side = 0;
#pragma unroll
  for (int size = 2; size <= kTile; size *= 2) {
    if (size / 2 >= count) break;
#pragma unroll
    for (int stride = size / 2; stride > 0; stride /= 2) {
      const int distance = stride / kSortRun;
      Entries other;
      if (distance >= 32) {
        exchange[side][threadIdx.x] = mine;
        __syncthreads();
        other = exchange[side][threadIdx.x ^ distance];
        side ^= 1;
      } else {
#pragma unroll
        for (int i = 0; i < kSortRun; i++) {
          other.at[i] = distance > 0 ? __shfl_xor_sync(kFullWarp, mine.at[i], distance)
                                     : mine.at[(i ^ stride) % kSortRun];
        }
      }
#pragma unroll
      for (int i = 0; i < kSortRun; i++) {
        const int place = threadIdx.x * kSortRun + i;
        const bool lower = ((place & stride) == 0) == ((place & size) == 0);
        mine.at[i] = lower ? min(mine.at[i], other.at[i]) : max(mine.at[i], other.at[i]);
      }
    }
  }
}

// The block's sorted entries for `count` indices from `first` on, and their weights if there are
// any.
template <typename R>
__device__ __forceinline__ Entries sorted_entries(const pcops_gather_args& a, int64_t first,
                                                  int count, Pack<R, kSortRun>& weights,
                                                  pcops_fault_flag fault) {
  const int start = threadIdx.x * kSortRun;
  LoadedIndex loaded[kSortRun];
#pragma unroll
  for (int i = 0; i < kSortRun; i++) {
    if (start + i < count) loaded[i].load(a.idx, first + start + i);
  }
  Entries entries;
  bool bad = false;
#pragma unroll
  for (int i = 0; i < kSortRun; i++) {
    const int index = loaded[i].checked(a.idx, static_cast<int>(a.points), bad);
    entries.at[i] = index < 0 ? kNoEntry : static_cast<uint32_t>(index) << kTileBits | (start + i);
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
  sort_entries(entries, count);
  weights = {};
#pragma unroll
  for (int i = 0; i < kSortRun; i++) {
    if (a.weight == nullptr || entries.at[i] == kNoEntry) continue;
    const uint32_t place = entries.at[i] % kTile;
    weights.at[i] = static_cast<const R*>(a.weight)[first + place];
    entries.at[i] += place / static_cast<uint32_t>(a.neighbors) - place;
  }
  return entries;
}

template <typename R>
__global__ void __launch_bounds__(kSortThreads)
    sort_tiles(const pcops_gather_args a, const Tiles<R> tiles, const pcops_fault_flag fault) {
  const int64_t b = blockIdx.x / tiles.count, column = blockIdx.x % tiles.count * tiles.columns;
  const auto count = static_cast<int>(pcops_min(tiles.columns, a.columns - column) * a.neighbors);
  Pack<R, kSortRun> weights;
  reinterpret_cast<Entries*>(tiles.entries)[thread_index()] =
      sorted_entries(a, (b * a.columns + column) * a.neighbors, count, weights, fault);
  if (a.weight != nullptr)
    reinterpret_cast<Pack<R, kSortRun>*>(tiles.weights)[thread_index()] = weights;
}

// The next tile is loaded into registers while this one is summed.
template <typename T, bool kWeighted>
__global__ void __launch_bounds__(kSumThreads, 2)
    sum_tiles(const pcops_gather_args a, const Windows windows, const Tiles<Real<T>> tiles) {
  using Term = Sum<Real<T>>;
  const Window<T, kSumThreads> window(a, windows, blockIdx.x);
  Term* staged = window.sums() + windows.length;
  const T* grad = static_cast<const T*>(a.grad) + window.row * a.columns + threadIdx.x;

  Pack<T, kChannels<T>> columns[kSumRun] = {};
  const auto load_columns = [&](int tile) {
    const int first = tile * tiles.columns;
    const int count = min(tiles.columns, static_cast<int>(a.columns) - first);
#pragma unroll
    for (int i = 0; i < kSumRun; i++) {
      if (i * kSumThreads + static_cast<int>(threadIdx.x) >= count) break;
      columns[i] =
          read_column<kChannels<T>>(grad + first + i * kSumThreads, a.columns, window.channels);
    }
  };
  Pack<uint32_t, kSumRun> entries;
  Pack<Real<T>, kSumRun> weights;
  const auto load_entries = [&](int tile) {
    const int64_t run = (window.b * tiles.count + tile) * kSumThreads + threadIdx.x;
    entries = reinterpret_cast<const decltype(entries)*>(tiles.entries)[run];
    if (kWeighted) weights = reinterpret_cast<const decltype(weights)*>(tiles.weights)[run];
  };

  load_columns(0);
  load_entries(0);
  window.open(a);
  for (int next = 1; next <= tiles.count; next++) {
#pragma unroll
    for (int i = 0; i < kSumRun; i++) {
      const int column = i * kSumThreads + threadIdx.x;
      if (column < tiles.columns) staged[column] = Term::of(columns[i]);
    }
    if (next < tiles.count) load_columns(next);
    __syncthreads();
    int keys[kSumRun];
    Term terms[kSumRun] = {};
#pragma unroll
    for (int i = 0; i < kSumRun; i++) {
      keys[i] = static_cast<int>(entries.at[i] >> kTileBits) - window.first;
      if (within(keys[i], window.length)) terms[i] = staged[entries.at[i] % kTile];
      if (kWeighted) terms[i] *= weights.at[i];
    }
    if (next < tiles.count) load_entries(next);
    sum_runs(keys, terms, window.length);
    window.add(keys, terms);
  }
  __syncthreads();
  window.store(a);
}

// Whether the block's keys in [0, length) all differ. May wrongly say no if `length` exceeds the
// bits of `words`. Ends with a barrier.
__device__ __forceinline__ bool distinct(const int (&keys)[kSortRun], int length, unsigned* words) {
  constexpr int kMaxWords = kMaxWindow * 4;
  for (int i = threadIdx.x; i < kMaxWords && i * 32 < length; i += kSortThreads) words[i] = 0;
  __syncthreads();
  unsigned seen = 0;
#pragma unroll
  for (int i = 0; i < kSortRun; i++) {
    const unsigned key = keys[i], bit = 1U << key % 32;
    if (within(keys[i], length)) seen |= atomicOr(words + key / 32 % kMaxWords, bit) & bit;
  }
  return __syncthreads_or(seen != 0) == 0;
}

// Where a cloud has one tile, a block sorts and sums it itself, and keeps the sums in registers
// while it writes a stretch of any length, window by window. Samples never repeat, and then there
// is nothing to sort or sum.
template <typename T>
__global__ void __launch_bounds__(kSortThreads, 2)
    sum_one_tile(const pcops_gather_args a, const Windows stretches, const pcops_fault_flag fault) {
  using Term = Sum<Real<T>>;
  const Window<T, kSortThreads> stretch(a, stretches, blockIdx.x);
  const T* grad = static_cast<const T*>(a.grad) + stretch.row * a.columns;
  const auto count = static_cast<int>(a.columns * a.neighbors);
  LoadedIndex loaded[kSortRun];
  Term terms[kSortRun] = {};
#pragma unroll
  for (int i = 0; i < kSortRun; i++) {
    const int m = i * kSortThreads + threadIdx.x;
    if (m >= a.columns) continue;
    if (a.weight == nullptr) loaded[i].load(a.idx, stretch.b * count + m);
    terms[i] = Term::of(read_column<kChannels<T>>(grad + m, a.columns, stretch.channels));
  }
  int keys[kSortRun];
  bool bad = false;
#pragma unroll
  for (int i = 0; i < kSortRun; i++) {
    keys[i] = loaded[i].checked(a.idx, static_cast<int>(a.points), bad) - stretch.first;
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);

  // Each use of shared memory is over, at a barrier, before the next replaces it.
  Term* staged = stretch.sums();
  if (a.weight != nullptr || !distinct(keys, stretch.length, reinterpret_cast<unsigned*>(staged))) {
#pragma unroll
    for (int i = 0; i < kSortRun; i++) {
      const int m = i * kSortThreads + threadIdx.x;
      if (m < a.columns) staged[m] = terms[i];
    }
    Pack<Real<T>, kSortRun> weights;
    const Entries entries = sorted_entries(a, stretch.b * count, count, weights, fault);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSortRun; i++) {
      keys[i] = static_cast<int>(entries.at[i] >> kTileBits) - stretch.first;
      terms[i] = within(keys[i], stretch.length) ? staged[entries.at[i] % kTile] : Term{};
      if (a.weight != nullptr) terms[i] *= weights.at[i];
    }
    sum_runs(keys, terms, stretch.length);
  }

  Window<T, kSortThreads> window = stretch;
  for (int left = stretch.length; left > 0; left -= kMaxWindow, window.first += kMaxWindow) {
    window.length = min(left, kMaxWindow);
    window.open(a);
    __syncthreads();
    window.add(keys, terms);
    __syncthreads();
    window.store(a);
#pragma unroll
    for (int i = 0; i < kSortRun; i++) keys[i] -= kMaxWindow;
  }
}

int tile_columns(const pcops_gather_args& a) {
  return static_cast<int>(pcops_min(kTile / a.neighbors / 8 * 8, a.columns));
}

template <typename T>
pcops_status sort_and_sum(pcops_context* ctx, const pcops_gather_args& a) {
  using R = Real<T>;
  const bool weighted = a.weight != nullptr;
  Tiles<R> tiles{};
  tiles.columns = tile_columns(a);
  tiles.count = static_cast<int>(tile_count(a));
  const int64_t sorts = a.batch * tiles.count;
  PCOPS_TRY_ALLOCATE(ctx, tiles.entries, sorts * kTile * (weighted ? 1 + sizeof(R) / 4 : 1));
  tiles.weights = reinterpret_cast<R*>(tiles.entries + sorts * kTile);
  PCOPS_TRY(launch(ctx, sort_tiles<R>, {blocks_for(sorts, 1), kSortThreads}, a, tiles, ctx->fault));

  const Windows windows = even_windows(a, device_info(ctx));
  const size_t shared = (windows.length + tiles.columns) * sizeof(Sum<R>);
  return launch(ctx, weighted ? sum_tiles<T, true> : sum_tiles<T, false>,
                {blocks_for(windows.blocks(a.batch), 1), kSumThreads, shared}, a, windows, tiles);
}

}  // namespace

int64_t tile_count(const pcops_gather_args& a) {
  return pcops_ceil_div(a.columns, tile_columns(a));
}

bool tiles_can_run(const pcops_gather_args& a, const DeviceInfo& device) {
  if (a.points > kNoEntry >> kTileBits || a.neighbors > kTile / 8) return false;
  // These kernels have no grid-stride loops, and tiles that are mostly empty must not take up much
  // scratch: beyond kFreeTiles, a tile has to hold kLeastEntries on average.
  constexpr int64_t kMostBlocks = 1 << 30, kFreeTiles = 1 << 14, kLeastEntries = 256;
  return even_windows(a, device).blocks(a.batch) < kMostBlocks &&
         a.batch * tile_count(a) <= kFreeTiles + a.batch * a.columns * a.neighbors / kLeastEntries;
}

pcops_status by_one_tile(pcops_context* ctx, const pcops_gather_args& a) {
  const int64_t packs = cut_points(a, a.points).blocks(a.batch);
  const DeviceInfo device = device_info(ctx);
  const int window = max_window(device.ampere);
  const Spans spans = cut_columns(a.points, packs, 2 * device.multiprocessors, window);
  const Windows stretches = cut_points(a, spans.length);
  const size_t shared = pcops_max(pcops_min(spans.length, window), a.columns) * sizeof(Sum<float>);
  const Shape shape = {blocks_for(stretches.blocks(a.batch), 1), kSortThreads, shared};
  return with_floating(ctx, a.dtype, [&](auto element) {
    return launch(ctx, sum_one_tile<decltype(element)>, shape, a, stretches, ctx->fault);
  });
}

pcops_status by_tiles(pcops_context* ctx, const pcops_gather_args& a) {
  return with_floating(ctx, a.dtype,
                       [&](auto element) { return sort_and_sum<decltype(element)>(ctx, a); });
}

}  // namespace pcops::scatter
