// Clouds of up to three dimensions in Hilbert order, under a bounding volume hierarchy (BVH) that a
// warp walks.
#pragma once

#include "cuda/neighbors/geometry.cuh"

namespace pcops {

// One cloud's tree. A box of level 0 holds a leaf of 32 sites, and each higher one 32 boxes of the
// level below. Indices ascend within a leaf.
template <typename T>
struct Tree {
  static constexpr int kLevels = 4;

  Site<T>* sites;  // a permutation of the cloud's rows, and then padding
  Box<T>* boxes;   // level by level
  unsigned leaves;

  __device__ unsigned count(int level) const {
    return (leaves + (1U << 5 * level) - 1) >> 5 * level;
  }
  __device__ bool is_built(int level) const { return level == 0 || count(level - 1) > 32; }
  __device__ Box<T>* boxes_of(int level) const {
    unsigned start = 0;
#pragma unroll
    for (int below = 0; below < kLevels - 1; below++) start += below < level ? count(below) : 0;
    return boxes + start;
  }
};

// The trees of a batch. That of n rows has at most n / 31 + kLevels boxes.
template <typename T>
struct SpatialIndex {
  static constexpr int kRowsPerBox = 31;

  pcops_clouds clouds;
  Site<T>* sites = nullptr;
  Box<T>* boxes;

  int64_t site_count(int64_t batch) const { return 32 * clouds_tiles(&clouds, batch, 32); }
  int64_t box_count(int64_t batch) const {
    return clouds_tiles(&clouds, batch, kRowsPerBox) + Tree<T>::kLevels * batch;
  }

  __device__ Tree<T> tree(int64_t b) const {
    return {sites + 32 * cloud_first_tile(&clouds, b, 32),
            boxes + cloud_first_tile(&clouds, b, kRowsPerBox) + Tree<T>::kLevels * b,
            (static_cast<unsigned>(cloud_rows(&clouds, b)) + 31) / 32};
  }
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
// `Search::kChangesCourse` says whether a visit can change the priorities. Of `shares` warps, a
// power of two, each may walk only its own `share` of the boxes of level 1.
template <typename T, typename Search>
class Walk {
 public:
  __device__ Walk(Tree<T> tree, Search& search, unsigned share, unsigned shares)
      : tree_(tree), search_(search), share_(share), shares_(shares) {}

  __device__ void run() {
    constexpr int kLast = Tree<T>::kLevels - 1;
#pragma unroll 1
    for (int root = 0; root * 32 < tree_.count(kLast); root++) descend<kLast>(root);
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
    const bool built = tree_.is_built(kLevel);
    if (kLevel == 1 && !built && share_ > 0) return;
    const bool owned = kLevel != 1 || (child & (shares_ - 1)) == share_;
    const Box<T>* boxes = tree_.boxes_of(kLevel);
    decltype(search_.bound()) least{};
    unsigned turn = kDone;
    if (built && owned && child < tree_.count(kLevel)) {
      const auto prospect = search_.assess(boxes[child]);
      least = prospect.least;
      turn = turn_of(prospect);
    }
    do {
      unsigned chosen = 0;
      if (built) {
        const unsigned next = reduce_min(least < search_.bound() ? turn : kDone);
        if (next == kDone) return;
        if (turn == next) turn = kDone;
        chosen = parent * 32 + next % 32;
        if (!search_.confirm(boxes[chosen])) continue;
      }
      if constexpr (kLevel > 0) {
        descend<kLevel - 1>(chosen);
      } else {
        search_.visit(tree_.sites[chosen * 32 + lane_index()]);
      }
      if constexpr (Search::kChangesCourse) {
        if (turn != kDone) turn = turn_of(search_.assess(boxes[child]));
      }
    } while (built);
  }

  const Tree<T> tree_;
  Search& search_;
  const unsigned share_, shares_;
};

template <typename T, typename Search>
__device__ void walk(const SpatialIndex<T>& index, int64_t b, Search& search, unsigned share = 0,
                     unsigned shares = 1) {
  Walk<T, Search>(index.tree(b), search, share, shares).run();
}

}  // namespace pcops
