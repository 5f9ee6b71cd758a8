// Top-k selection: ways for a warp to keep the k lowest entries of a stream.
//
// In each, `bound` is the same in all lanes, and nothing at or above it can be among the k lowest.
// All lanes call `offer` together, each with one entry; `finish` makes `at(i)` the i-th lowest, for
// the i that equal the lane modulo 32.
#pragma once

#include "cuda/base/warp.cuh"
#include "cuda/neighbors/choose.cuh"

namespace pcops {

// Distances are compared by their bits, which puts every NaN above infinity.
template <typename T>
struct alignas(2 * sizeof(T)) Neighbor {
  int index;
  T dist2;
};

__device__ inline bool operator<(Neighbor<float> a, Neighbor<float> b) {
  const auto bits = [](Neighbor<float> n) {
    return uint64_t{__float_as_uint(n.dist2)} << 32 | static_cast<uint32_t>(n.index);
  };
  return bits(a) < bits(b);
}

__device__ inline bool operator<(Neighbor<double> a, Neighbor<double> b) {
  const uint64_t left = __double_as_longlong(a.dist2), right = __double_as_longlong(b.dist2);
  return left < right || (left == right && a.index < b.index);
}

// An entry is a Neighbor, or a bare index. This one ranks after all real ones.
template <typename Entry>
__device__ Entry no_entry() {
  if constexpr (std::is_same_v<Entry, int>) {
    return PCOPS_NO_POINT;
  } else {
    return {PCOPS_NO_POINT, INFINITY};
  }
}

template <typename T>
__device__ Neighbor<T> from_lane(Neighbor<T> n, int lane) {
  return {from_lane(n.index, lane), from_lane(n.dist2, lane)};
}

// k = 1, in float32.
struct WarpMinimum {
  using Entry = Neighbor<float>;
  Entry bound = no_entry<Entry>();

  WarpMinimum() = default;
  __device__ WarpMinimum(int, int) {}

  __device__ void offer(Entry entry) {
    entry = entry < bound ? entry : bound;
    const unsigned bits = __float_as_uint(entry.dist2), least = reduce_min(bits);
    bound.index = reduce_min(bits == least ? entry.index : PCOPS_NO_POINT);
    bound.dist2 = __uint_as_float(least);
  }
  __device__ void finish() {}
  __device__ Entry at(int64_t i) const { return i == 0 ? bound : no_entry<Entry>(); }
};

// k up to 32, sorted across the lanes' registers.
template <typename Entry>
struct WarpList {
  // Sorting and merging a whole warp's offer costs as much as this many insertions.
  static constexpr int kFewInsertions = 8;

  Entry mine = no_entry<Entry>(), bound = no_entry<Entry>();
  int k;

  WarpList() = default;
  __device__ WarpList(int k, int) : k(k) {}

  __device__ void offer(Entry entry) {
    unsigned wanted = __ballot_sync(kFullWarp, entry < bound);
    if (wanted == 0) return;
    if (__popc(wanted) > kFewInsertions) {
      const Entry falling = from_lane(sort_lanes(entry), 31 - lane_index());
      mine = sort_bitonic_lanes(falling < mine ? falling : mine, 32);
    } else {
      do {
        const int lane = 31 - __clz(static_cast<int>(wanted));
        wanted ^= 1U << lane;
        const Entry added = from_lane(entry, lane), before = from_lane(mine, lane_index() - 1);
        if (added < mine) mine = lane_index() > 0 && added < before ? before : added;
      } while (wanted != 0);
    }
    bound = from_lane(mine, k - 1);
  }
  __device__ void finish() {}
  __device__ Entry at(int64_t i) const { return i < k ? mine : no_entry<Entry>(); }
};

// The part of dynamic shared memory that belongs to a block's pool number `slot`.
template <typename Entry>
__device__ Entry* pool_entries(int k, int slot) {
  extern __shared__ __align__(16) char pool_memory[];
  return reinterpret_cast<Entry*>(pool_memory) + slot * (k + kPoolQueue);
}

// Larger k, in shared memory.
// Entries under the bound wait behind the sorted ones, and are taken in 32 at a time by a merge
// whose cost grows with k.
template <typename Entry>
struct WarpPool {
  Entry* entries;
  Entry bound = no_entry<Entry>();
  unsigned count = 0, waiting = 0, k;

  WarpPool() = default;

  __device__ WarpPool(int k, int slot) : entries(pool_entries<Entry>(k, slot)), k(k) {}

  __device__ void offer(Entry entry) {
    const unsigned wanted = __ballot_sync(kFullWarp, entry < bound);
    if (entry < bound) entries[k + waiting + count_below(wanted)] = entry;
    waiting += __popc(wanted);
    if (waiting >= 32) take_in();
  }

  __device__ void finish() {
    if (waiting > 0) take_in();
  }

  __device__ Entry at(int64_t i) const { return i < count ? entries[i] : no_entry<Entry>(); }

 private:
  __device__ void take_in() {
    __syncwarp();
    const unsigned taken = min(waiting, 32U);
    waiting -= taken;
    merge(lane_index() < taken ? entries[k + waiting + lane_index()] : no_entry<Entry>(), taken);
    count = min(count + taken, k);
    if (count == k) bound = entries[k - 1];
  }

  // Finds each newcomer's place, and then moves the others up from the top down.
  __device__ void merge(Entry added, unsigned taken) {
    added = sort_lanes(added);
    const unsigned lane = lane_index(), end = min(count + taken, k);
    unsigned place = 0;
    for (unsigned step = 1U << 31 >> __clz(static_cast<int>(count | 1)); step > 0; step /= 2) {
      if (place + step <= count && entries[place + step - 1] < added) place += step;
    }
    place += lane;
    const int last = count > 0 ? static_cast<int>(from_lane(place, 0) / 32) : INT32_MAX;
    for (int row = static_cast<int>((end - 1) / 32); row >= last; row--) {
      const unsigned to = row * 32 + lane;
      const unsigned fresh = reduce_or(place / 32 == row ? 1U << place % 32 : 0);
      const unsigned from =
          to - __popc(__ballot_sync(kFullWarp, place / 32 < row)) - count_below(fresh);
      const bool moves = to < end && (fresh >> lane & 1) == 0;
      const Entry moved = moves ? entries[from] : added;
      __syncwarp();
      if (moves) entries[to] = moved;
    }
    __syncwarp();
    if (place < end) entries[place] = added;
    __syncwarp();
  }
};

template <typename Selector>
constexpr bool kIsPool = false;
template <typename Entry>
constexpr bool kIsPool<WarpPool<Entry>> = true;

// The dynamic shared memory of one selector.
template <typename Selector>
size_t selector_bytes(int64_t k) {
  return kIsPool<Selector> ? (k + kPoolQueue) * sizeof(Selector::bound) : 0;
}

// A cloud's indices count from `first`.
__device__ inline int64_t public_index(int index, int first) {
  return index == PCOPS_NO_POINT ? -1 : first + index;
}

// The distances may be left out.
template <typename T>
__device__ void write_neighbor(Neighbor<T> found, const pcops_knn_args& args, int64_t slot,
                               int first) {
  if (args.dist2) static_cast<T*>(args.dist2)[slot] = found.dist2;
  args.idx[slot] = public_index(found.index, first);
}

template <typename Selector>
__device__ void write_neighbors(const Selector& best, const pcops_knn_args& args, int64_t b,
                                int64_t row) {
  const auto first = static_cast<int>(cloud_first_index(&args.pairs.points, b));
#pragma unroll 1
  for (int64_t i = lane_index(); i < args.k; i += 32) {
    write_neighbor(best.at(i), args, row * args.k + i, first);
  }
}

}  // namespace pcops
