// A block's counting sort of its points into near-cubic cells in Morton order. Samples spread
// evenly in space however the points crowd, so a uniform grid serves. It decides only the speed.
#pragma once

#include "cuda/sampling/rounds.cuh"

namespace pcops::sampling {

constexpr int kCellBits = 12;
constexpr int kAxisBits = 8;

struct SortSpace {
  Pack<int, (1 << kCellBits) / kThreads> cells[kThreads];
  uint16_t spread[3][1 << kAxisBits];  // what each step along an axis adds to a cell's number
  float bounds[6][kWarps];             // the largest x, y, z, -x, -y and -z
  int sums[kWarps];
};

// The third largest of the warps' maxima, so that a stray point does not stretch the grid.
__device__ inline float robust_bound(const float* maxima) {
  float own = lane_index() < kWarps ? maxima[lane_index()] : -INFINITY, bound = -INFINITY;
  for (int rank = 0; rank < 3; rank++) {
    const float next = warp_highest(own);
    if (next > -INFINITY) bound = next;
    if (own == next) own = -INFINITY;
  }
  return bound;
}

struct CellGrid {
  float low[3], scale[3];

  // `bounds` are those of this thread's points.
  __device__ CellGrid(SortSpace& s, const float (&bounds)[6]) {
    for (int c = 0; c < 6; c++) {
      const float bound = warp_highest(bounds[c]);
      if (lane_index() == 0) s.bounds[c][warp_index()] = bound;
    }
    __syncthreads();
    if (warp_index() < 6) {
      const float bound = robust_bound(s.bounds[warp_index()]);
      __syncwarp();
      if (lane_index() == 0) s.bounds[warp_index()][0] = bound;
    }
    __syncthreads();
    divide(s);
    __syncthreads();
  }

  // Each bit of a cell's number, from the top, halves the longest side.
  __device__ void divide(SortSpace& s) {
    float side[3];
    unsigned spread[3] = {}, step[3];
    for (int c = 0; c < 3; c++) {
      low[c] = -s.bounds[c + 3][0];
      side[c] = s.bounds[c][0] - low[c];
      scale[c] = __fdividef(1 << kAxisBits, side[c]);
      step[c] = 1 << kAxisBits;
    }
#pragma unroll 1
    for (unsigned bit = 1 << (kCellBits - 1); bit > 0; bit /= 2) {
      const bool x = side[0] >= fmaxf(side[1], side[2]), y = !x & (side[1] >= side[2]);
      const bool halved[3] = {x, y, !(x | y)};
      for (int c = 0; c < 3; c++) {
        side[c] *= halved[c] ? 0.5f : 1;
        step[c] >>= halved[c];
        spread[c] |= halved[c] && (threadIdx.x & step[c]) ? bit : 0;
      }
    }
    for (int c = 0; c < 3 && threadIdx.x < 1 << kAxisBits; c++)
      s.spread[c][threadIdx.x] = spread[c];
  }

  template <typename T>
  __device__ int* cell(SortSpace& s, const Point<T>& p) const {
    const float at[3] = {float(p.x), float(p.y), float(p.z)};
    int cell = 0;
    for (int c = 0; c < 3; c++) {
      cell |= s.spread[c][min(__float2uint_rd((at[c] - low[c]) * scale[c]), (1U << kAxisBits) - 1)];
    }
    return reinterpret_cast<int*>(s.cells) + cell;
  }
};

// Turns the cells' counts into their first slots, and returns the total.
__device__ inline int place_cells(SortSpace& s) {
  auto firsts = s.cells[threadIdx.x];
  int sum = 0;
  for (int& first : firsts.at) {
    sum += first;
    first = sum - first;
  }
  const int through = warp_inclusive_sum(sum);
  if (lane_index() == 31) s.sums[warp_index()] = through;
  __syncthreads();
  const int of_warp = lane_index() < kWarps ? s.sums[lane_index()] : 0;
  const int before = reduce_add(lane_index() < warp_index() ? of_warp : 0) + through - sum;
  for (int& first : firsts.at) first += before;
  s.cells[threadIdx.x] = firsts;
  __syncthreads();
  return reduce_add(of_warp);
}

// Sorts those of points `first`, `first + stride`, ... that can be taken, and returns their number.
template <typename T>
__device__ int sort_points(const SampledCloud<T>& cloud, int first, int stride, SortSpace& s,
                           Point<T>* points, unsigned* orders) {
  const auto visit = [&](auto function) {
    constexpr int kInFlight = 3;
    const int step = kThreads * stride;
#pragma unroll 1
    for (int i = threadIdx.x * stride + first; i < cloud.length; i += kInFlight * step) {
      Point<T> p[kInFlight];
      for (int k = 0; k < kInFlight; k++) p[k] = cloud.point(min(i + k * step, cloud.length - 1));
      for (int k = 0, j = i; k < kInFlight; k++, j += step) {
        if (j < cloud.length && cloud.is_free(j, p[k])) function(j, p[k]);
      }
    }
  };
  float bounds[6];
  for (float& bound : bounds) bound = -INFINITY;
  visit([&](int, const Point<T>& p) {
    const T at[6] = {p.x, p.y, p.z, -p.x, -p.y, -p.z};
    for (int c = 0; c < 6; c++) bounds[c] = fmaxf(bounds[c], at[c]);
  });
  s.cells[threadIdx.x] = {};
  const CellGrid grid(s, bounds);
  visit([&](int, const Point<T>& p) { atomicAdd(grid.cell(s, p), 1); });
  __syncthreads();
  const int count = place_cells(s);
  visit([&](int i, const Point<T>& p) {
    const int slot = atomicAdd(grid.cell(s, p), 1);
    points[slot] = p;
    orders[slot] = order_of(i);
  });
  return count;
}

}  // namespace pcops::sampling
