// What a GPU derives from a neighbour table. Both forms hold a row as row + 1, so that the zeros of
// a skipped asynchronous copy mean "none". Kernels check every word they read from either.
#pragma once

#include "common/sparse_conv/table.h"
#include "cuda/base/runtime.cuh"
#include "cuda/base/warp.cuh"

namespace pcops {

constexpr int kGroupRows = SPARSE_GROUP_ROWS;
constexpr int kTileGroups = SPARSE_TILE_GROUPS;
constexpr int kTileRows = SPARSE_TILE_ROWS;

// The output rows, ordered so that those of a tile have neighbours at much the same offsets.
// A tile's record holds, for each of its groups of rows:
//
//   outputs    the output rows
//   inputs(k)  the rows they read at offset k; left unwritten if the group reads none
//   masks(w)   which of offsets 32 w to 32 w + 31 the group reads at
template <typename Word>
struct PlanTile {
  Word* record;
  int offsets;

  __device__ PlanTile(Word* plan, int offsets, int64_t tile)
      : record(plan + tile * sparse_tile_words(offsets)), offsets(offsets) {}
  __device__ Word* outputs() const { return record; }
  __device__ Word* inputs(int k) const { return record + (k + 1) * kTileRows; }
  __device__ Word* masks(int word) const { return inputs(offsets) + word * kTileGroups; }
};

// The bits of mask `word` that stand for an offset.
__device__ inline unsigned existing_offsets(int offsets, int word) {
  const int left = offsets - 32 * word;
  return left >= 32 ? ~0U : (1U << left) - 1;
}

// Each list's length, then each list: (input row, output row) in order of the latter.
template <typename Pair>
struct PairLists {
  Pair* words;
  int lists, capacity;

  __device__ Pair* length(int list) const { return words + list; }
  __device__ Pair* pairs(int list) const { return words + lists + int64_t{list} * capacity; }
};

}  // namespace pcops
