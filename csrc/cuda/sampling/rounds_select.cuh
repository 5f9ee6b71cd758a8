// How a round gets its candidates: each block offers its best points, and all read every offer.
#pragma once

#include "cuda/sampling/rounds_buckets.cuh"

namespace pcops::sampling {

constexpr int kOffers = kThreads;  // from all of a cloud's blocks, thresholds included
constexpr int kBins = 256;

template <typename T>
constexpr int kKeyWords = sizeof(T) / 4 + 1;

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
struct OfferSpace {
  List<T, kOffers> list;
  alignas(32) int bins[kBins + 1];  // the last takes what is too far down to matter
  Key<T> top_keys[kWarps];
  unsigned top_words[kWarps];
  int widest, own_count, count;
};

// Counts `word` by its gap below `top`, eight bins to an octave so that no scale need be known.
__device__ inline void count_gap(int* bins, unsigned top, unsigned word, unsigned depth) {
  const int bin = (__float_as_int(__uint2float_rz(top - word + 1)) >> 20) - (127 << 3);
  atomicAdd(bins + (top - word <= depth ? bin : kBins), 1);
}

// The widest gap whose bins hold at most `quota` points, or -1 if the ties at the top are too many.
// Begins and ends with a barrier.
template <typename T>
__device__ int widest_gap(OfferSpace<T>& s, int quota) {
  __syncthreads();
  if (uniform(warp_index()) == 0) {
    auto sums = reinterpret_cast<const Pack<int, kBins / 32>*>(s.bins)[lane_index()];
    for (int i = 1; i < kBins / 32; i++) sums.at[i] += sums.at[i - 1];
    const int sum = sums.at[kBins / 32 - 1];
    const int room = quota + 1 - (warp_inclusive_sum(sum) - sum);
    unsigned fitting = 0;
    for (const int through : sums.at) fitting += through < room;
    fitting = __reduce_add_sync(kFullWarp, fitting);
    if (lane_index() == 0)
      s.widest = __float2int_ru(__int_as_float((fitting + (127 << 3)) << 20)) - 2;
  }
  __syncthreads();
  return s.widest;
}

// Completes a threshold of which too many points share the top word, a word at a time.
template <typename T, int kRows>
__device__ Key<T> split_ties(const Share<T, kRows>& share, OfferSpace<T>& s, bool tied_bucket,
                             Key<T> prefix, int quota) {
#pragma unroll 1
  for (int shift = 32 * (kKeyWords<T> - 2); shift >= 0; shift -= 32) {
    const auto for_tied_words = [&](auto function) {
      share.for_leaves_of(tied_bucket, [&](int slot) {
        for (int r = 0; r < kRows; r++, slot += 32) {
          const Key<T> key = key_of(share.points[slot].nearest, share.orders[slot]);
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

// A key that the share's best point reaches, and at most `quota` points do. `window` is how far
// below the top distance to look, and follows the gaps that the rounds find.
template <typename T, int kRows>
__device__ Key<T> find_threshold(const Share<T, kRows>& share, OfferSpace<T>& s, int quota,
                                 unsigned& window) {
  constexpr unsigned kOctave = sizeof(T) == 4 ? 1 << 23 : 1 << 20;
  constexpr int kShift = 32 * (kKeyWords<T> - 1);
  if (threadIdx.x < kBins) s.bins[threadIdx.x] = 0;
  const unsigned top = block_max(top_word(share.top), s.top_words, kWarps);
  const unsigned depth = min(min(window, 2 * kOctave), top);
  share.for_leaves_of(top_word(share.top) >= top - depth, [&](int slot) {
    unsigned words[kRows];
    for (int r = 0; r < kRows; r++) words[r] = top_word(share.points[slot + 32 * r].nearest);
    for (const unsigned word : words) count_gap(s.bins, top, word, depth);
  });
  const int widest = widest_gap(s, quota);
  if (widest < 0)
    return split_ties(share, s, top_word(share.top) == top, Key<T>{top} << kShift, quota);
  const unsigned gap = min(static_cast<unsigned>(widest), depth);
  window = 3 * gap + kOctave / 512;
  return Key<T>{top - gap} << kShift;
}

// Lists the share's points that reach the returned threshold.
template <typename T, int kRows>
__device__ Key<T> offer(const Share<T, kRows>& share, OfferSpace<T>& s, int quota,
                        unsigned& window) {
  if (threadIdx.x == 0) s.own_count = s.count = 0;
  Key<T> threshold = find_threshold(share, s, quota, window);
  threshold += threshold == 0;
  const T least = distance_in<T>(threshold);
  share.for_leaves_of(share.top >= least, [&](int first) {
    unsigned rows = 0;
    for (int r = 0; r < kRows; r++)
      rows |= share.points[first + 32 * r].nearest >= least ? 1 << r : 0;
    while (rows) {
      const int r = 31 - __clz(rows), slot = first + 32 * r;
      rows ^= 1U << r;
      const Point<T> point = share.points[slot];
      const Key<T> key = key_of(point.nearest, share.orders[slot]);
      if (key >= threshold) s.list.put(atomicAdd(&s.own_count, 1), point, key, slot);
    }
  });
  __syncthreads();
  return threshold;
}

// An offer in flight, or with slot -1 its block's threshold.
template <typename T>
struct Letter {
  T x, y, z;
  unsigned key[kKeyWords<T>];
  int slot;
};

// A letter travels in 16-byte packets, which arrive whole. Each carries the round's number, so a
// reader needs no fence and no flag, and an exchange costs one trip through memory.
template <typename T>
constexpr int kPackets = (sizeof(Letter<T>) + 11) / 12;

template <typename T>
__device__ void send(uint4* to, int stride, unsigned round, const Letter<T>& letter) {
  unsigned words[kPackets<T>][3] = {};
  memcpy(words, &letter, sizeof letter);
  for (const auto& w : words) {
    asm volatile(
        "{ .reg .b128 p; .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};"
        "mov.b128 p, {a, b}; st.relaxed.gpu.global.b128 [%0], p; }" ::"l"(to),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(round)
        : "memory");
    to += stride;
  }
}

template <typename T>
__device__ Letter<T> receive(const uint4* from, int stride, unsigned round) {
  unsigned words[kPackets<T>][3], stale;
  do {
    stale = 0;
    for (int p = 0; p < kPackets<T>; p++) {
      unsigned sent;
      asm volatile(
          "{ .reg .b128 p; .reg .b64 a, b; ld.relaxed.gpu.global.b128 p, [%4];"
          "mov.b128 {a, b}, p; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
          : "=r"(words[p][0]), "=r"(words[p][1]), "=r"(words[p][2]), "=r"(sent)
          : "l"(from + p * stride)
          : "memory");
      stale |= sent ^ round;
    }
  } while (stale);
  Letter<T> letter;
  memcpy(&letter, words, sizeof letter);
  return letter;
}

// A cloud's mail: (2, packets, blocks, each), all zero at first. Rounds alternate between the two
// halves, and no block can be two rounds ahead of another, so what it overwrites has been read.
struct Mail {
  uint4* packets;
  int each, total;  // letters from one block, and from all
  int first;        // this block's
  unsigned round = 0;
};

// Replaces the block's list by the offers of all blocks that reach the highest threshold.
template <typename T>
__device__ void exchange(OfferSpace<T>& s, Key<T> threshold, Mail& mail) {
  uint4* box = mail.packets + ++mail.round % 2 * kPackets<T> * mail.total + threadIdx.x;
  const unsigned place = threadIdx.x - mail.first;
  const bool own = place < mail.each;
  if (own) {
    const bool real = place < s.own_count;
    const Point<T> p = s.list.points[place];
    const Key<T> key = real ? s.list.keys[place] : threshold;
    Letter<T> letter = {p.x, p.y, p.z, {}, real ? s.list.slots[place] : -1};
    memcpy(letter.key, &key, sizeof letter.key);
    send(box, mail.total, mail.round, letter);
  }
  __syncwarp();
  Letter<T> letter = {};
  if (threadIdx.x < mail.total) letter = receive<T>(box, mail.total, mail.round);
  Key<T> key = 0;
  memcpy(&key, letter.key, sizeof letter.key);
  threshold = block_max(letter.slot < 0 ? key : 0, s.top_keys, kWarps);
  if (letter.slot >= 0 && key >= threshold) {
    s.list.put(atomicAdd(&s.count, 1), {letter.x, letter.y, letter.z, distance_in<T>(key)}, key,
               own ? letter.slot : -1);
  }
  __syncthreads();
}

}  // namespace pcops::sampling
