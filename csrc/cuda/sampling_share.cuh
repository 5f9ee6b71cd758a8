// A block's share of a cloud, kept in spatial buckets that most samples cannot reach.
//
// Block g of G holds points g, g + G, ...: a thinned copy of the whole cloud. The best points of a
// round are therefore spread evenly over the blocks, and sorting needs no exchange between them.
#pragma once

#include "cuda/sampling.cuh"

namespace pcops::sampling {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kLeaf = 64;  // the slots that a warp takes in one step; a bucket is a run of leaves
constexpr int kBuckets = 512;
constexpr int kCellBits = 12;
constexpr int kAxisBits = 8;
constexpr int kHits = 64;

template <typename T>
struct Box {
  Pack<T, 4> low, high;
};

struct SortSpace {
  int cells[1 << kCellBits];
  uint16_t spread[3][1 << kAxisBits];  // what each step along an axis adds to a cell's number
  float bounds[2][3][kWarps];
  int sums[kWarps];
};

__device__ inline int warp_inclusive_sum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kFullWarp, value, step);
    if (lane() >= step) value += below;
  }
  return value;
}

// NaN is ignored.
template <typename T>
__device__ T warp_least(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    value = fmin(value, __shfl_xor_sync(kFullWarp, value, step));
  }
  return value;
}

// The third least of the warps' minima, so that a stray point does not stretch the grid.
__device__ inline float robust_least(const float* minima) {
  float own = lane() < kWarps ? minima[lane()] : INFINITY, least = INFINITY;
  for (int rank = 0; rank < 3; rank++) {
    const float next = warp_least(own);
    if (next < INFINITY) least = next;
    if (lane() == __ffs(__ballot_sync(kFullWarp, own == next)) - 1) own = INFINITY;
  }
  return least;
}

// Near-cubic cells in Morton order. It decides only the speed, never the result.
struct Grid {
  float low[3], scale[3];
  int last[3];

  // `visit` passes this thread's points to its argument.
  template <typename Visit>
  __device__ Grid(SortSpace& s, Visit visit) {
    float least[2][3] = {{INFINITY, INFINITY, INFINITY}, {INFINITY, INFINITY, INFINITY}};
    visit([&](int, const auto& p) {
      const float at[3] = {float(p.x), float(p.y), float(p.z)};
      for (int c = 0; c < 6; c++) {
        least[c / 3][c % 3] = fminf(least[c / 3][c % 3], c < 3 ? at[c] : -at[c - 3]);
      }
    });
    for (int c = 0; c < 6; c++) {
      const float bound = warp_least(least[c / 3][c % 3]);
      if (lane() == 0) s.bounds[c / 3][c % 3][warp()] = bound;
    }
    __syncthreads();
    if (warp() < 6) {
      float* minima = s.bounds[warp() / 3][warp() % 3];
      const float bound = robust_least(minima);
      __syncwarp();
      if (lane() == 0) minima[0] = bound;
    }
    __syncthreads();
    divide(s);
    __syncthreads();
  }

  // Each bit of a cell's number, from the top, halves the longest side.
  __device__ void divide(SortSpace& s) {
    float side[3];
    int bits[3] = {};
    unsigned positions[3] = {};
    for (int c = 0; c < 3; c++) low[c] = s.bounds[0][c][0], side[c] = -s.bounds[1][c][0] - low[c];
#pragma unroll 1
    for (int bit = kCellBits - 1; bit >= 0; bit--) {
      const int axis = side[0] >= fmaxf(side[1], side[2]) ? 0 : side[1] >= side[2] ? 1 : 2;
      for (int c = 0; c < 3; c++) {
        if (c == axis && bits[c] < kAxisBits) side[c] /= 2, bits[c]++, positions[c] |= 1U << bit;
      }
    }
    for (int c = 0; c < 3; c++) {
      scale[c] = __frcp_rn(side[c]);
      last[c] = (1 << bits[c]) - 1;
      if (threadIdx.x > last[c]) continue;
      unsigned spread = 0;
      for (unsigned left = positions[c], step = threadIdx.x; step; step /= 2, left &= left - 1) {
        if (step % 2) spread |= left & -left;
      }
      s.spread[c][threadIdx.x] = spread;
    }
  }

  template <typename T>
  __device__ int cell(const SortSpace& s, const Point<T>& p) const {
    const float at[3] = {float(p.x), float(p.y), float(p.z)};
    int cell = 0;
    for (int c = 0; c < 3; c++) {
      cell |= s.spread[c][min(max(__float2int_rd((at[c] - low[c]) * scale[c]), 0), last[c])];
    }
    return cell;
  }
};

// Turns the cells' counts into their first slots, and returns the total.
__device__ inline int place_cells(SortSpace& s) {
  constexpr int kEach = (1 << kCellBits) / kThreads;
  auto& own = reinterpret_cast<Pack<int, kEach>*>(s.cells)[threadIdx.x];
  Pack<int, kEach> firsts = own;
  int sum = 0;
  for (int& first : firsts.at) sum += first, first = sum - first;
  const int through = warp_inclusive_sum(sum);
  if (lane() == 31) s.sums[warp()] = through;
  __syncthreads();
  const int of_warp = lane() < kWarps ? s.sums[lane()] : 0;
  const int before = __reduce_add_sync(kFullWarp, lane() < warp() ? of_warp : 0) + through - sum;
  for (int& first : firsts.at) first += before;
  own = firsts;
  __syncthreads();
  return __reduce_add_sync(kFullWarp, of_warp);
}

// Warp w owns buckets w, w + kWarps, ..., and its lane k knows the top distance in the k-th.
template <typename T>
struct Share {
  Point<T>* points;  // in shared memory if they fit
  unsigned* orders;
  Box<T>* boxes;  // this warp's
  int slots = 0, span = 0, owned = 0;
  T top = 0;

  __device__ int begin(int k) const { return (k * kWarps + warp()) * span; }
  __device__ int end(int k) const { return min(begin(k) + span, slots); }

  __device__ void fill(const Cloud<T>& cloud, int block, int blocks, SortSpace& s) {
    const auto visit = [&](auto function) {
#pragma unroll 2
      for (int i = threadIdx.x * blocks + block; i < cloud.length; i += kThreads * blocks) {
        const Point<T> p = cloud.point(i);
        if (cloud.is_free(i, p)) function(i, p);
      }
    };
    for (int cell = threadIdx.x; cell < 1 << kCellBits; cell += kThreads) s.cells[cell] = 0;
    const Grid grid(s, visit);
    visit([&](int, const Point<T>& p) { atomicAdd(s.cells + grid.cell(s, p), 1); });
    __syncthreads();
    const int count = place_cells(s);
    visit([&](int i, const Point<T>& p) {
      const int slot = atomicAdd(s.cells + grid.cell(s, p), 1);
      points[slot] = p;
      orders[slot] = order_of(i);
    });
    const int leaves = (count + kLeaf - 1) / kLeaf;
    slots = leaves * kLeaf;
    span = max((leaves + kBuckets - 1) / kBuckets, 1) * kLeaf;
    owned = ((slots + span - 1) / span + kWarps - 1 - warp()) / kWarps;
    if (const int slot = count + threadIdx.x; slot < slots) {
      points[slot] = {NAN, NAN, NAN, 0};
      orders[slot] = 0;
    }
    __syncthreads();
    for (int k = 0; k < owned; k++) enclose(k);
    top = lane() < owned ? INFINITY : 0;
  }

  __device__ void enclose(int k) {
    Box<T> box = {{INFINITY, INFINITY, INFINITY}, {-INFINITY, -INFINITY, -INFINITY}};
    for (int slot = begin(k) + lane(); slot < end(k); slot += 32) {
      const Point<T> p = points[slot];
      const T at[3] = {p.x, p.y, p.z};
      for (int c = 0; c < 3; c++) {
        box.low.at[c] = fmin(box.low.at[c], at[c]);
        box.high.at[c] = fmax(box.high.at[c], at[c]);
      }
    }
    for (int c = 0; c < 3; c++) {
      box.low.at[c] = warp_least(box.low.at[c]);
      box.high.at[c] = -warp_least(-box.high.at[c]);
    }
    if (lane() == 0) boxes[k] = box;
  }

  // Passes `function` each slot, and its distance, of the buckets whose lanes say `wanted`.
  template <typename Function>
  __device__ void visit(bool wanted, Function function) const {
    for (unsigned left = __ballot_sync(kFullWarp, wanted && lane() < owned); left;
         left &= left - 1) {
      const int k = __ffs(left) - 1;
#pragma unroll 1
      for (int slot = begin(k) + lane(); slot < end(k); slot += kLeaf) {
        const T first = points[slot].nearest, second = points[slot + 32].nearest;
        function(slot, first);
        function(slot + 32, second);
      }
    }
  }

  // Lowers the distances for new samples. `hits` has room for kHits, and is this warp's.
  __device__ void lower(const Point<T>* samples, int count, Point<T>* hits) {
    for (int k = 0; k < owned; k++) {
      const Box<T> box = boxes[k];
      const T reach = __shfl_sync(kFullWarp, top, k);
      int found = 0;
      for (int base = 0; base < count; base += 32) {
        const Point<T> p = samples[min(base + lane(), count - 1)];
        const auto gap = [&](int c, T x) {
          return x - fmin(fmax(x, box.low.at[c]), box.high.at[c]);
        };
        const bool hit =
            base + lane() < count && dist2(gap(0, p.x), gap(1, p.y), gap(2, p.z)) < reach;
        const unsigned hit_lanes = __ballot_sync(kFullWarp, hit);
        if (hit) hits[found + __popc(hit_lanes & lanes_below())] = p;
        found += __popc(hit_lanes);
        if (found > (base + 32 < count ? kHits - 36 : 0)) lower_bucket(k, hits, found), found = 0;
      }
    }
  }

  __device__ void lower_bucket(int k, Point<T>* hits, int count) {
    if (lane() < 3) hits[count + lane()] = {NAN, NAN, NAN};
    __syncwarp();
    T highest = 0;
#pragma unroll 1
    for (int slot = begin(k) + lane(); slot < end(k); slot += kLeaf) {
      Point<T> p = points[slot], q = points[slot + 32];
#pragma unroll 1
      for (int h = 0; h < count; h += 4) {
#pragma unroll
        for (int u = 0; u < 4; u++) {
          const Point<T> sample = hits[h + u];
          p.nearest = fmin(p.nearest, dist2(p, sample));
          q.nearest = fmin(q.nearest, dist2(q, sample));
        }
      }
      points[slot].nearest = p.nearest;
      points[slot + 32].nearest = q.nearest;
      highest = fmax(highest, fmax(p.nearest, q.nearest));
    }
    highest = from_bits(warp_max(bits_of(highest)));
    if (lane() == k) top = highest;
    __syncwarp();
  }
};

}  // namespace pcops::sampling
