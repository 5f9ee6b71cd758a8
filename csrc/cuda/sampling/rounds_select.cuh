// Selects a block's best points for a round: a histogram of the distances gives a threshold that at
// most a quota of points reach, as in one pass of a radix select.
#pragma once

#include "cuda/sampling/rounds_buckets.cuh"

namespace pcops::sampling {

constexpr int kBins = 256;

template <typename T, int kCount>
struct List {
  Point<T> points[kCount];
  Key<T> keys[kCount];
  int slots[kCount];  // -1 for another block's point

  __device__ void put(int at, const Point<T>& point, Key<T> key, int slot) {
    points[at] = point;
    keys[at] = key;
    slots[at] = slot;
  }
};

template <typename T>
struct SelectSpace {
  List<T, kListed> list;
  alignas(32) int bins[kBins + 1];  // the last takes what is too far down to matter
  Key<T> top_keys[kWarps];
  unsigned top_words[kWarps];
  int widest, own_count, count;
};

// Counts `word` in a histogram of its gap below `top`. The bins are logarithmic, so that no scale
// need be known: a float's exponent and first three mantissa bits are about 8 log2 of its value,
// which gives eight bins for each doubling of the gap.
__device__ inline void count_gap(int* bins, unsigned top, unsigned word, unsigned depth) {
  const int bin = (__float_as_int(__uint2float_rz(top - word + 1)) >> 20) - (127 << 3);
  atomicAdd(bins + (top - word <= depth ? bin : kBins), 1);
}

// The widest gap whose bins hold at most `quota` points, or -1 if the ties at the top are too many.
// The number of bins that fit becomes a gap again by the inverse of count_gap's float trick. Begins
// and ends with a barrier.
template <typename T>
__device__ int widest_gap(SelectSpace<T>& s, int quota) {
  __syncthreads();
  if (uniform(warp_index()) == 0) {
    auto sums = reinterpret_cast<const Pack<int, kBins / 32>*>(s.bins)[lane_index()];
    for (int i = 1; i < kBins / 32; i++) sums.at[i] += sums.at[i - 1];
    const int sum = sums.at[kBins / 32 - 1];
    const int room = quota + 1 - (warp_inclusive_sum(sum) - sum);
    unsigned fitting = 0;
    for (const int through : sums.at) fitting += through < room;
    fitting = reduce_add(fitting);
    if (lane_index() == 0)
      s.widest = __float2int_ru(__int_as_float((fitting + (127 << 3)) << 20)) - 2;
  }
  __syncthreads();
  return s.widest;
}

// Completes a threshold of which too many points share the top word, a word at a time.
template <typename T, int kRows>
__device__ Key<T> split_ties(const Partition<T, kRows>& partition, SelectSpace<T>& s,
                             bool tied_bucket, Key<T> prefix, int quota) {
#pragma unroll 1
  for (int shift = 32 * (kKeyWords<T> - 2); shift >= 0; shift -= 32) {
    const auto for_tied_words = [&](auto function) {
      partition.for_leaves_of(tied_bucket, [&](int slot) {
        for (int r = 0; r < kRows; r++, slot += 32) {
          const Key<T> key = key_of(partition.points[slot].nearest, partition.orders[slot]);
          if ((key ^ prefix) >> shift >> 32 == 0) function(static_cast<unsigned>(key >> shift));
        }
      });
    };
    unsigned top = 0;
    for_tied_words([&](unsigned word) { top = max(top, word); });
    top = block_max(top, s.top_words, kWarps);
    if (threadIdx.x < kBins) s.bins[threadIdx.x] = 0;
    __syncthreads();
    const unsigned depth = min(top, INT_MAX - 1U);
    for_tied_words([&](unsigned word) { count_gap(s.bins, top, word, depth); });
    const int widest = widest_gap(s, quota);
    prefix |= Key<T>{top - min(static_cast<unsigned>(max(widest, 0)), depth)} << shift;
    if (widest >= 0) break;
  }
  return prefix;
}

// A key that the partition's best point reaches, and at most `quota` points do. `window` is how far
// below the top distance to look, and follows the gaps that the rounds find.
template <typename T, int kRows>
__device__ Key<T> find_threshold(const Partition<T, kRows>& partition, SelectSpace<T>& s, int quota,
                                 unsigned& window) {
  constexpr unsigned kOctave = sizeof(T) == 4 ? 1 << 23 : 1 << 20;
  constexpr int kShift = 32 * (kKeyWords<T> - 1);
  if (threadIdx.x < kBins) s.bins[threadIdx.x] = 0;
  const unsigned top = block_max(top_word(partition.top), s.top_words, kWarps);
  const unsigned depth = min(min(window, 2 * kOctave), top);
  partition.for_leaves_of(top_word(partition.top) >= top - depth, [&](int slot) {
    unsigned words[kRows];
    for (int r = 0; r < kRows; r++) words[r] = top_word(partition.points[slot + 32 * r].nearest);
    for (const unsigned word : words) count_gap(s.bins, top, word, depth);
  });
  const int widest = widest_gap(s, quota);
  if (widest < 0)
    return split_ties(partition, s, top_word(partition.top) == top, Key<T>{top} << kShift, quota);
  const unsigned gap = min(static_cast<unsigned>(widest), depth);
  window = 3 * gap + kOctave / 512;
  return Key<T>{top - gap} << kShift;
}

// Lists the partition's points that reach the returned threshold.
template <typename T, int kRows>
__device__ Key<T> select_candidates(const Partition<T, kRows>& partition, SelectSpace<T>& s,
                                    int quota, unsigned& window) {
  if (threadIdx.x == 0) s.own_count = s.count = 0;
  Key<T> threshold = find_threshold(partition, s, quota, window);
  threshold += threshold == 0;
  const T least = distance_in<T>(threshold);
  partition.for_leaves_of(partition.top >= least, [&](int first) {
    unsigned rows = 0;
    for (int r = 0; r < kRows; r++)
      rows |= partition.points[first + 32 * r].nearest >= least ? 1 << r : 0;
    while (rows) {
      const int r = 31 - __clz(rows), slot = first + 32 * r;
      rows ^= 1U << r;
      const Point<T> point = partition.points[slot];
      const Key<T> key = key_of(point.nearest, partition.orders[slot]);
      if (key >= threshold) s.list.put(atomicAdd(&s.own_count, 1), point, key, slot);
    }
  });
  __syncthreads();
  return threshold;
}

}  // namespace pcops::sampling
