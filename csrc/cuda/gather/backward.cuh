// A scatter-add by sorting and segmented scan, in a fixed order and with no atomics.
//
// A block owns a window of points in a pack of channels, and keeps their sums in shared memory. It
// takes its terms a tile at a time, sorted by destination, so that equal destinations form runs. A
// segmented scan sums each run, and the thread that holds a run's end adds it to the window. Every
// thread has the same work however the indices are distributed.
#pragma once

#include "cuda/gather/gather.cuh"

namespace pcops::scatter {

constexpr int kTileBits = 11;
constexpr int kTile = 1 << kTileBits;

// Turing's shared memory holds a shorter window beside a tile.
constexpr int max_window(bool ampere) { return ampere ? 4096 : 1536; }

template <typename T>
constexpr int kChannels = 16 / sizeof(Real<T>);

template <typename R>
struct alignas(16) Sum {
  static constexpr int kCount = 16 / sizeof(R);
  R at[kCount];

  template <typename T>
  static __device__ Sum of(const Pack<T, kCount>& pack) {
    Sum sum;
#pragma unroll
    for (int c = 0; c < kCount; c++) sum.at[c] = R(pack.at[c]);
    return sum;
  }
  __device__ void operator+=(const Sum& other) {
#pragma unroll
    for (int c = 0; c < kCount; c++) at[c] += other.at[c];
  }
  __device__ void operator*=(R factor) {
#pragma unroll
    for (int c = 0; c < kCount; c++) at[c] *= factor;
  }
  __device__ Sum from_below(int lanes) const {
    Sum sum;
#pragma unroll
    for (int c = 0; c < kCount; c++) sum.at[c] = __shfl_up_sync(kFullWarp, at[c], lanes);
    return sum;
  }
};

__device__ inline bool within(int key, int length) {
  return static_cast<unsigned>(key) < static_cast<unsigned>(length);
}

// Each thread holds kRun terms of a tile, whose keys ascend through the block. Afterwards the last
// term of each run holds the run's sum, and the others have the key -1. Only runs with keys in
// [0, length) are summed in full. Has one barrier, and needs another before it is called again.
template <typename Term, int kRun>
__device__ __forceinline__ void sum_runs(int (&keys)[kRun], Term (&terms)[kRun], int length) {
  constexpr int kWarps = kTile / kRun / 32;
  __shared__ Term tails[kWarps];
  __shared__ int first_keys[kWarps], last_keys[kWarps];
  const int lane = lane_index(), warp = warp_index(), first = keys[0], last = keys[kRun - 1];
#pragma unroll
  for (int i = 1; i < kRun; i++) {
    if (keys[i] == keys[i - 1]) terms[i] += terms[i - 1];
  }

  // `tail` becomes the sum of this warp's terms with the key `last`, up to this thread.
  Term tail = terms[kRun - 1];
#pragma unroll 1
  for (int step = 1; step < 32; step *= 2) {
    const bool joined =
        __shfl_up_sync(kFullWarp, last, step) == last && lane >= step && within(last, length);
    if (!__any_sync(kFullWarp, joined)) break;
    const Term below = tail.from_below(step);
    if (joined) tail += below;
  }
  if (lane == 0) first_keys[warp] = first;
  if (lane == 31) last_keys[warp] = last, tails[warp] = tail;
  Term carry = tail.from_below(1);
  if (__shfl_up_sync(kFullWarp, last, 1) != first || lane == 0) carry = {};
  int next = __shfl_down_sync(kFullWarp, first, 1);
  __syncthreads();

  if (lane == 31) next = warp + 1 < kWarps ? first_keys[warp + 1] : -1;
  if (within(first, length) && first != next) {
    for (int w = warp - 1; w >= 0 && last_keys[w] == first; w--) carry += tails[w];
  }
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    if (keys[i] == first) terms[i] += carry;
    if (keys[i] == (i + 1 < kRun ? keys[(i + 1) % kRun] : next)) keys[i] = -1;
  }
}

// How the output is shared out: block by block, windows fastest, then packs of channels.
struct Windows {
  int length;
  int64_t count, packs;

  __host__ __device__ int64_t blocks(int64_t batch) const { return batch * packs * count; }
};

inline Windows cut_points(const pcops_gather_args& a, int64_t length) {
  const int64_t packs = pcops_ceil_div(a.channels, a.dtype == PCOPS_F64 ? 2 : 4);
  return {static_cast<int>(length), pcops_ceil_div(a.points, length), packs};
}

// The fewest windows of equal length.
inline Windows even_windows(const pcops_gather_args& a, const DeviceInfo& device) {
  const int64_t count = pcops_ceil_div(a.points, max_window(device.ampere));
  return cut_points(a, pcops_round_up(pcops_ceil_div(a.points, count), 32));
}

// All threads of a block call `open`, `add` and `store` together, with a barrier between each two.
// A thread stores the sums that it opened, so the next `open` needs none.
template <typename T, int kThreads>
struct Window {
  using Term = Sum<Real<T>>;
  int64_t b, row;
  int first, length, channels;

  __device__ Window(const pcops_gather_args& a, const Windows& windows, int64_t block) {
    const int64_t pack = block / windows.count;
    b = pack / windows.packs;
    const int64_t channel = (pack - b * windows.packs) * kChannels<T>;
    row = b * a.channels + channel;
    channels = static_cast<int>(pcops_min(kChannels<T>, a.channels - channel));
    first = static_cast<int>((block - pack * windows.count) * windows.length);
    length = static_cast<int>(pcops_min(windows.length, a.points - first));
  }

  static __device__ Term* sums() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<Term*>(shared);
  }

  __device__ void open(const pcops_gather_args& a) const {
    if (!a.accumulate) {
      for (int n = threadIdx.x; n < length; n += kThreads) sums()[n] = {};
      return;
    }
    const T* out = static_cast<const T*>(a.out) + row * a.points + first;
#pragma unroll 2
    for (int n = threadIdx.x; n < length; n += kThreads) {
      sums()[n] = Term::of(read_column<kChannels<T>>(out + n, a.points, channels));
    }
  }

  // Takes what sum_runs left, with keys that count from the window's start.
  template <int kRun>
  __device__ __forceinline__ void add(const int (&keys)[kRun], const Term (&terms)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      if (!within(keys[i], length)) continue;
      Term sum = sums()[keys[i]];
      sum += terms[i];
      sums()[keys[i]] = sum;
    }
  }

  __device__ void store(const pcops_gather_args& a) const {
    T* out = static_cast<T*>(a.out) + row * a.points + first;
#pragma unroll 2
    for (int n = threadIdx.x; n < length; n += kThreads) {
      const Term sum = sums()[n];
#pragma unroll
      for (int c = 0; c < kChannels<T>; c++) {
        if (c < channels) store_streaming(out + c * a.points + n, T(sum.at[c]));
      }
    }
  }
};

// Sorts each tile of indices by itself and stages the gradient tile by tile. Every window reads all
// of its cloud's tiles, so this suits small clouds and short index lists.
bool tiles_can_run(const pcops_gather_args& a, const DeviceInfo& device);
int64_t tile_count(const pcops_gather_args& a);  // in one cloud
pcops_status by_tiles(pcops_context* ctx, const pcops_gather_args& a);

// The same in one launch, for clouds with at most kTile entries each.
pcops_status by_one_tile(pcops_context* ctx, const pcops_gather_args& a);

// Sorts all indices together, and reads the gradient from memory. Serves any size.
pcops_status by_sorting(pcops_context* ctx, const pcops_gather_args& a);

// Adds in no fixed order, into scratch that holds the sums of kAtomicWidth channels together.
constexpr int kAtomicWidth = 8;
pcops_status by_atomics(pcops_context* ctx, const pcops_gather_args& a);

// Adds unweighted float or double terms straight to `out`, in no fixed order.
pcops_status in_place(pcops_context* ctx, const pcops_gather_args& a);

}  // namespace pcops::scatter
