// A sample sort within a cooperative kernel, where a radix sort of such keys takes a dozen passes.
//
// Distinct keys are sorted by counting the smaller ones: first a sample among itself, then every
// key within its bucket between two samples. With n^(2/3) samples, both take some n^(4/3) steps.
#pragma once

#include <cooperative_groups.h>

#include <cmath>

#include "common/voxels/set.h"
#include "cuda/base/warp.cuh"

namespace pcops {

constexpr int kSortThreads = 1024, kSortWarps = kSortThreads / 32;

// Orders as its voxel does.
struct alignas(16) VoxelKey {
  int64_t major, minor;
};

__device__ inline VoxelKey key_of(voxel v) {
  const auto join = [](int32_t high, int32_t low) {
    return static_cast<int64_t>(uint64_t{static_cast<uint32_t>(high)} << 32 |
                                (static_cast<uint32_t>(low) ^ 1U << 31));
  };
  return {join(v.at[0], v.at[1]), join(v.at[2], v.at[3])};
}

__device__ inline voxel voxel_of(VoxelKey key) {
  return {{static_cast<int32_t>(key.major >> 32), static_cast<int32_t>(key.major) ^ INT32_MIN,
           static_cast<int32_t>(key.minor >> 32), static_cast<int32_t>(key.minor) ^ INT32_MIN}};
}

__device__ inline bool operator<(VoxelKey a, VoxelKey b) {
  return (a.major < b.major) | ((a.major == b.major) & (a.minor < b.minor));
}

// Warps are dealt to the blocks in turn, which spreads out a small input or a large bucket.
__device__ inline int64_t dealt_thread_index() {
  return (int64_t{warp_index()} * gridDim.x + blockIdx.x) * 32 + lane_index();
}

struct VoxelSort {
  int count, spacing, samples;
  VoxelKey* keys;  // the input, and its labels
  int* labels;
  VoxelKey* splitters;  // the samples, sorted
  VoxelKey* grouped;    // the keys, bucket by bucket
  int2* places;         // each key's bucket, and its place there
  int2* origins;        // each grouped key's bucket and label
  int* starts;          // (samples + 2): each bucket's size, and then where it starts

  explicit VoxelSort(int64_t count)
      : count(static_cast<int>(count)),
        spacing(static_cast<int>(std::cbrt(count)) + 1),
        samples(this->count / spacing) {}

  // A sort of the first `few` keys alone.
  __device__ VoxelSort first(int few) const {
    VoxelSort part = *this;
    part.count = few, part.samples = few / spacing;
    return part;
  }

  int64_t words() const { return 13 * int64_t{count} + 5 * int64_t{samples} + 2; }

  // `memory` has words() words, aligned to 16 bytes.
  void place(int32_t* memory) {
    keys = reinterpret_cast<VoxelKey*>(memory);
    grouped = keys + count;
    splitters = grouped + count;
    places = reinterpret_cast<int2*>(splitters + samples);
    origins = places + count;
    labels = reinterpret_cast<int*>(origins + count);
    starts = labels + count;
  }

  // One key out of each `spacing`, at a hashed place so that no period in the input shows.
  __device__ VoxelKey sample(int i) const {
    uint32_t h = i * 0x9e3779b1U;
    h = (h ^ h >> 16) * 0x85ebca6bU;
    return keys[int64_t{i} * spacing + __umulhi(h, spacing)];
  }

  // A warp ranks one sample against tiles of all of them.
  __device__ void sort_samples() const {
    constexpr int kLoads = 2, kTile = kLoads * kSortThreads;
    __shared__ VoxelKey tile[kTile];
    const int lane = lane_index();
    for (int first = blockIdx.x; first < samples; first += gridDim.x * kSortWarps) {
      const int own = first + warp_index() * gridDim.x;
      const VoxelKey key = sample(min(own, samples - 1));
      int rank = 0;
      for (int start = 0; start < samples; start += kTile) {
        const int size = min(kTile, samples - start);
        VoxelKey loaded[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; i++) {
          loaded[i] =
              sample(start + min(static_cast<int>(i * kSortThreads + threadIdx.x), size - 1));
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kLoads; i++) tile[i * kSortThreads + threadIdx.x] = loaded[i];
        __syncthreads();
        if (own >= samples) continue;
#pragma unroll 4
        for (int i = lane; i < size; i += 32) rank += tile[i] < key;
      }
      rank = reduce_add(rank);
      if (lane == 0 && own < samples) splitters[rank] = key;
    }
  }

  __device__ void choose_bucket(int64_t i) const {
    const VoxelKey key = keys[i];
    int low = 0;
    for (int high = samples; low < high;) {
      const int middle = (low + high) / 2;
      if (splitters[middle] < key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    places[i] = make_int2(low, atomicAdd(starts + low, 1));
  }

  // One block turns sizes into starts. Each thread takes a run of buckets.
  __device__ void find_starts() const {
    __shared__ int warp_sums[kSortWarps];
    const int lane = lane_index(), warp = warp_index(), buckets = samples + 2;
    const int run = (buckets + kSortThreads - 1) / kSortThreads;
    const int begin = threadIdx.x * run, end = min(begin + run, buckets);
    int own = 0;
    for (int i = begin; i < end; i++) own += starts[i];
    int sum = warp_inclusive_sum(own);
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    sum += reduce_add(lane < warp ? warp_sums[lane] : 0) - own;
    for (int i = begin; i < end; i++) {
      const int size = starts[i];
      starts[i] = sum;
      sum += size;
    }
  }

  // Calls ranked(rank, voxel, label) once for each key. The whole grid must take part, in blocks of
  // kSortThreads.
  template <typename Ranked>
  __device__ void run(const cooperative_groups::grid_group& grid, Ranked ranked) const {
    const int64_t first = dealt_thread_index(), step = thread_count();
    for (int64_t i = first; i < samples + 2; i += step) starts[i] = 0;
    sort_samples();
    grid.sync();
    for (int64_t i = first; i < count; i += step) choose_bucket(i);
    grid.sync();
    if (blockIdx.x == 0) find_starts();
    grid.sync();
    for (int64_t i = first; i < count; i += step) {
      const int2 place = places[i];
      const int at = starts[place.x] + place.y;
      grouped[at] = keys[i];
      origins[at] = make_int2(place.x, labels[i]);
    }
    grid.sync();
    for (int64_t at = first; at < count; at += step) {
      const VoxelKey key = grouped[at];
      const int2 origin = origins[at];
      const int begin = starts[origin.x], end = starts[origin.x + 1];
      int rank = begin;
#pragma unroll 8
      for (int other = begin; other < end; other++) rank += grouped[other] < key;
      ranked(rank, voxel_of(key), origin.y);
    }
  }
};

}  // namespace pcops
