// A block's partition of a cloud, kept in spatial buckets that most samples are too far away to
// change.
//
// Block g of G holds points g, g + G, ...: a thinned copy of the whole cloud. The best points of a
// round are therefore spread evenly over the blocks, and sorting needs no exchange between them.
#pragma once

#include "cuda/sampling/rounds_cell_sort.cuh"

namespace pcops::sampling {

constexpr int kBuckets = kThreads;

// The samples that are near enough to a bucket to lower a distance in it. The list is read four at
// a time, and padded with sample 0.
struct Hits {
  alignas(4) uint8_t at[kCandidates + 8];
};

// A bucket is a run of leaves, and a leaf has kRows slots for each lane. Warp w owns buckets w,
// w + kWarps, ..., and its lane k knows the box of the k-th and the top distance in it.
template <typename T, int kRows>
struct Partition {
  static constexpr int kLeaf = 32 * kRows;

  Point<T>* points;  // in shared memory if they fit
  unsigned* orders;
  int slots, span, first, owned;
  T top, low[3], high[3];

  // Passes `function` this lane's first slot in each leaf of the warp's k-th bucket.
  template <typename Function>
  __device__ void for_leaves(int k, Function function) const {
    int leaf = first + k * kWarps * span;
    const int end = min(leaf + span, slots);
#pragma unroll 1
    do {
      function(leaf + lane_index());
    } while ((leaf += kLeaf) < end);
  }

  // The same for the buckets whose lanes say `wanted`.
  template <typename Function>
  __device__ void for_leaves_of(bool wanted, Function function) const {
    unsigned left = __ballot_sync(kFullWarp, wanted && lane_index() < owned);
    while (left) {
      const int k = 31 - __clz(left);
      left ^= 1U << k;
      for_leaves(k, function);
    }
  }

  __device__ void fill(const SampledCloud<T>& cloud, int block, int blocks, SortSpace& s) {
    const int count = sort_points(cloud, block, blocks, s, points, orders);
    const int leaves = (count + kLeaf - 1) / kLeaf;
    slots = leaves * kLeaf;
    span = max((leaves + kBuckets - 1) / kBuckets, 1) * kLeaf;
    first = uniform(warp_index() * span);
    owned = uniform(((slots + span - 1) / span + kWarps - 1 - warp_index()) / kWarps);
    if (const int slot = count + threadIdx.x; slot < slots) {
      points[slot] = {NAN, NAN, NAN, 0};
      orders[slot] = 0;
    }
    __syncthreads();
    top = lane_index() < owned ? INFINITY : 0;
    for (int c = 0; c < 3; c++) low[c] = high[c] = 0;
#pragma unroll 1
    for (int k = 0; k < owned; k++) enclose(k);
  }

  __device__ void enclose(int k) {
    T bounds[6];
    for (T& bound : bounds) bound = -INFINITY;
    for_leaves(k, [&](int slot) {
      for (int r = 0; r < kRows; r++) {
        const Point<T> p = points[slot + 32 * r];
        const T at[6] = {p.x, p.y, p.z, -p.x, -p.y, -p.z};
        for (int c = 0; c < 6; c++) bounds[c] = fmax(bounds[c], at[c]);
      }
    });
    for (T& bound : bounds) bound = warp_highest(bound);
    for (int c = 0; c < 3 && lane_index() == k; c++) {
      high[c] = bounds[c];
      low[c] = -bounds[c + 3];
    }
  }

  // `hits` is this warp's.
  __device__ void lower(const Point<T>* samples, int sample_count, Hits& hits) {
#pragma unroll 1
    for (int k = 0; k < owned; k++) {
      const int count = find_hits(k, samples, sample_count, hits);
      if (count == 0) continue;
      T highest = 0;
      for_leaves(k, [&](int slot) {
        highest = fmax(highest, lower_leaf(points + slot, samples, hits, count));
      });
      highest = from_bits(warp_max(bits_of(highest)));
      if (lane_index() == k) top = highest;
      __syncwarp();
    }
  }

  __device__ int find_hits(int k, const Point<T>* samples, int sample_count, Hits& hits) const {
    const auto from_owner = [&](T value) { return __shfl_sync(kFullWarp, value, k); };
    const T max_dist2 = from_owner(top);
    T from[3], to[3];
    for (int c = 0; c < 3; c++) {
      from[c] = from_owner(low[c]);
      to[c] = from_owner(high[c]);
    }
    const auto gap = [&](int c, T x) { return x - fmin(fmax(x, from[c]), to[c]); };
    int count = 0;
#pragma unroll 1
    for (int base = 0; base < sample_count; base += 64) {
      const Point<T> pair[2] = {samples[base + lane_index()], samples[base + 32 + lane_index()]};
      for (int r = 0, i = base + lane_index(); r < 2; r++, i += 32) {
        const Point<T>& p = pair[r];
        const bool hit =
            (squared_norm(gap(0, p.x), gap(1, p.y), gap(2, p.z)) < max_dist2) & (i < sample_count);
        const unsigned lanes = __ballot_sync(kFullWarp, hit);
        const int at = count + count_below(lanes);
        if (hit) hits.at[at] = i;
        count += __popc(lanes);
      }
    }
    if (lane_index() < 3) hits.at[count + lane_index()] = 0;
    __syncwarp();
    return count;
  }

  // Returns this lane's top distance.
  static __device__ T lower_leaf(Point<T>* column, const Point<T>* samples, const Hits& hits,
                                 int count) {
    Point<T> p[kRows];
    for (int r = 0; r < kRows; r++) p[r] = column[32 * r];
    const auto* quads = reinterpret_cast<const unsigned*>(hits.at);
    unsigned quad = *quads;
#pragma unroll 1
    do {
      Point<T> four[4];
      for (int h = 0; h < 4; h++) four[h] = samples[quad >> 8 * h & 0xff];
      quad = *++quads;
      for (const Point<T>& sample : four) {
        for (Point<T>& q : p) q.nearest = fmin(q.nearest, dist2(q, sample));
      }
    } while ((count -= 4) > 0);
    T highest = 0;
    for (int r = 0; r < kRows; r++) {
      column[32 * r].nearest = p[r].nearest;
      highest = fmax(highest, p[r].nearest);
    }
    return highest;
  }
};

}  // namespace pcops::sampling
