// Clouds of up to three dimensions in Hilbert order, under a bounding volume hierarchy (BVH) that a
// warp walks.
#pragma once

#include "cuda/neighbors/geometry.cuh"

namespace pcops {

// A box of level 0 holds a leaf of 32 sites, and each higher one 32 boxes of the level below.
// Indices ascend within a leaf.
template <typename T>
struct SpatialIndex {
  static constexpr int kLevels = 4;

  Site<T>* sites = nullptr;  // (batch, 32 * count[0]); a permutation of each cloud, then padding
  Box<T>* boxes;             // (batch, box_count)
  int start[kLevels], count[kLevels], box_count;
  int top;  // the highest level that is built

  __device__ Site<T>* sites_of(int64_t b) const { return sites + b * count[0] * 32; }
  __device__ Box<T>* boxes_of(int64_t b) const { return boxes + b * box_count; }
};

// Indexes the points and, unless `queries` is null, the queries, in the same launches.
template <typename T>
pcops_status build_indexes(pcops_context* ctx, const pcops_cloud_pairs& pairs,
                           SpatialIndex<T>* points, SpatialIndex<T>* queries);

// What a search makes of a box: the least entry that it could offer, and how soon to look.
template <typename Entry>
struct Prospect {
  Entry least;
  unsigned priority;  // below 2^31, lowest first
};

// A warp's walk through one cloud's tree. All lanes call these members of `Search` together:
//   bound()        an entry, the same in all lanes, at or above which nothing is wanted
//   assess(box)    the Prospect of a box, each lane having its own
//   confirm(box)   whether to enter a box, the same in all lanes, whose turn has come
//   visit(site)    takes a leaf, one site to a lane
// `Search::kChangesCourse` says whether a visit can change the priorities.
template <typename T, typename Search>
class Walk {
 public:
  __device__ Walk(const SpatialIndex<T>& index, int64_t b, Search& search)
      : index_(index), sites_(index.sites_of(b)), boxes_(index.boxes_of(b)), search_(search) {}

  __device__ void run() {
    constexpr int kLast = SpatialIndex<T>::kLevels - 1;
#pragma unroll 1
    for (int root = 0; root * 32 < index_.count[kLast]; root++) descend<kLast>(root);
  }

 private:
  template <typename Entry>
  static __device__ unsigned turn_of(Prospect<Entry> prospect) {
    return (prospect.priority & ~31U) | lane_index();
  }

  // Visits the children of box `parent`, one to a lane, for as long as one could beat the bound.
  // A level that is not built is passed through.
  template <int kLevel>
  __device__ void descend(unsigned parent) {
    constexpr unsigned kDone = ~0U;
    const unsigned child = parent * 32 + lane_index();
    const bool built = kLevel == 0 || kLevel <= index_.top;
    const Box<T>* boxes = boxes_ + index_.start[kLevel];
    decltype(search_.bound()) least{};
    unsigned turn = kDone;
    if (built && child < index_.count[kLevel]) {
      const auto prospect = search_.assess(boxes[child]);
      least = prospect.least;
      turn = turn_of(prospect);
    }
    do {
      unsigned chosen = 0;
      if (built) {
        const unsigned next = __reduce_min_sync(kFullWarp, least < search_.bound() ? turn : kDone);
        if (next == kDone) return;
        if (turn == next) turn = kDone;
        chosen = parent * 32 + next % 32;
        if (!search_.confirm(boxes[chosen])) continue;
      }
      if constexpr (kLevel > 0) {
        descend<kLevel - 1>(chosen);
      } else {
        search_.visit(sites_[chosen * 32 + lane_index()]);
      }
      if constexpr (Search::kChangesCourse) {
        if (turn != kDone) turn = turn_of(search_.assess(boxes[child]));
      }
    } while (built);
  }

  const SpatialIndex<T>& index_;
  const Site<T>* sites_;
  const Box<T>* boxes_;
  Search& search_;
};

template <typename T, typename Search>
__device__ void walk(const SpatialIndex<T>& index, int64_t b, Search& search) {
  Walk<T, Search>(index, b, search).run();
}

}  // namespace pcops
