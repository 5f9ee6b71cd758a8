// Finds the few pairs of boxes whose bounding circles meet, and packs them into whole warps.
#pragma once

#include "common/boxes/overlap.h"
#include "cuda/base/warp.cuh"

namespace pcops {

constexpr int kTileThreads = 256, kTileColumns = 128, kTileRows = 256, kTilePairs = 8192;

struct Box {
  double at[BOX_FIELDS];

  __device__ Box(pcops_box_format format, const void* boxes, int64_t row) {
    read_box(format, boxes, row, at);
  }

  __device__ double overlap(const Box& other, bool normalize, wide* gradient = nullptr) const {
    wide a[BOX_FIELDS], b[BOX_FIELDS];
#pragma unroll
    for (int field = 0; field < BOX_FIELDS; field++)
      a[field] = at[field], b[field] = other.at[field];
    return box_overlap(a, b, normalize, gradient).value;
  }
};

template <typename T>
struct alignas(16) Circle {
  T x, y, radius;
  int row;

  // Row -1 gives a circle that meets nothing.
  static __device__ Circle of(pcops_box_format format, const void* boxes, int64_t row) {
    if (row < 0) return {0, 0, NAN, -1};
    const Box box(format, boxes, row);
    return {static_cast<T>(box.at[BOX_X]), static_cast<T>(box.at[BOX_Y]),
            static_cast<T>(box_radius(box.at)), static_cast<int>(row)};
  }

  __device__ bool meets(const Circle& other) const {
    const T dx = x - other.x, dy = y - other.y, reach = radius + other.radius;
    return dx * dx + dy * dy <= reach * reach;
  }
};

// A block's tile of at most kTilePairs pairs, in shared memory.
template <typename T>
struct PairTile {
  Circle<T> rows[kTileRows], columns[kTileColumns];
  uint16_t queue[kTilePairs];
  int queued;

  // Once the block has stored its circles: calls `every(r, c)` on each pair, and then `near(r, c)`
  // on those for which that held and whose circles meet. Ends with a barrier.
  template <typename Every, typename Near>
  __device__ void sift(int height, int width, Every every, Near near) {
    if (threadIdx.x == 0) queued = 0;
    __syncthreads();
    const int step = kTileThreads / width, c = static_cast<int>(threadIdx.x) % width;
    const int first = static_cast<int>(threadIdx.x) / width;
    const Circle<T> column = columns[c];
    // A thread first marks its near pairs, so that it takes room in the queue once.
    uint64_t marks = 0;
#pragma unroll 4
    for (int r = first < step ? first : height, k = 0; r < height; r += step, k++) {
      marks |= uint64_t{every(r, c) && column.meets(rows[r])} << k;
    }
    for (int at = marks ? atomicAdd(&queued, __popcll(marks)) : 0; marks; marks &= marks - 1) {
      const int r = first + step * (__ffsll(static_cast<long long>(marks)) - 1);
      queue[at++] = static_cast<uint16_t>(r * kTileColumns + c);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < queued; i += kTileThreads) {
      near(queue[i] / kTileColumns, queue[i] % kTileColumns);
    }
    __syncthreads();
  }
};

// At least half the threads have a column, so none has more pairs than `marks` has bits.
static_assert(kTilePairs / (kTileThreads / 2) <= 64 && 2 * kTileColumns <= kTileThreads);

}  // namespace pcops
