// What the two kernels of the weight gradient share.
//
// The gradient is one GEMM for each offset, summed over that offset's pairs, and is run split-K:
// the pairs are dealt to a number of slots in proportion to their count, and a block sums one
// slot's pairs for one tile of channels. A slot takes every n-th step rather than one stretch, so
// all blocks sweep the rows together and find them in L2. A last kernel adds the slots in order.
#pragma once

#include "cuda/sparse_conv/operands.cuh"
#include "cuda/sparse_conv/plan.cuh"
#include "cuda/sparse_conv/ptx/mma.cuh"

namespace pcops {

struct WeightGradient {
  PairLists<const int2> lists;
  int offsets;
  Rows feats, grad_out;
  int slots, tiles_in, tiles_out;  // the grid is their product, with the last running fastest
  int padded_in, padded_out;
  void* partials;  // (slots, padded_in, padded_out) Real<T>
  int2* spans;     // each offset's first slot, and how many it has

  __device__ int list_of(int k) const { return k < lists.lists ? k : offsets - 1 - k; }
  __device__ int pair_count(int k) const {
    return min(max(__ldg(lists.length(list_of(k))).x, 0), lists.capacity);
  }
};

// A block's work: part `part` of `parts` of one offset's pairs. `parts` is 0 if it has none.
struct Assignment {
  const int2* pairs;
  int count;
  bool swapped;
  int part, parts;
  int slot, tile_in, tile_out;

  // Starts copying a pair to shared memory; one past the end becomes (0, 0), which is no row.
  __device__ void fetch(int2* to, int64_t pair) const {
    copy_or_zero<8>(shared_address(to), pairs + (pair < count ? pair : 0), pair < count);
  }
  __device__ unsigned input(int2 pair) const { return swapped ? pair.y : pair.x; }
  __device__ unsigned output(int2 pair) const { return swapped ? pair.x : pair.y; }
};

// For whole warps. Finds the smallest quota of pairs with which the slots suffice.
__device__ inline Assignment find_assignment(const WeightGradient& g) {
  constexpr unsigned kUnit = 64;
  const int lane = lane_index();
  const auto units_of = [&](int k) { return k < g.offsets ? g.pair_count(k) / kUnit + 1 : 0; };
  const unsigned own_units = units_of(lane);
  const auto parts_of = [&](int k, unsigned quota) {
    return ((k < 32 ? own_units : units_of(k)) + quota - 1) / quota;
  };
  unsigned quota = g.lists.capacity / kUnit + 1;
  for (unsigned too_few = 0; too_few + 1 < quota;) {
    const unsigned middle = (too_few + quota) / 2;
    unsigned needed = 0;
    for (int k = lane; k < g.offsets; k += 32)
      needed = min(needed + parts_of(k, middle), g.slots + 1U);
    (reduce_add(needed) <= g.slots ? quota : too_few) = middle;
  }
  Assignment work = {};
  work.tile_out = blockIdx.x % g.tiles_out;
  work.tile_in = blockIdx.x / g.tiles_out % g.tiles_in;
  work.slot = blockIdx.x / g.tiles_out / g.tiles_in;
  for (int first_offset = 0, first_slot = 0; first_offset < g.offsets; first_offset += 32) {
    const int parts = parts_of(first_offset + lane, quota);
    const int end = first_slot + warp_inclusive_sum(parts);
    if (const unsigned later = __ballot_sync(kFullWarp, end > work.slot)) {
      const int owner = __ffs(later) - 1, k = first_offset + owner;
      work.parts = __shfl_sync(kFullWarp, parts, owner);
      work.part = work.slot - __shfl_sync(kFullWarp, end - parts, owner);
      work.pairs = g.lists.pairs(g.list_of(k));
      work.count = g.pair_count(k);
      work.swapped = g.list_of(k) != k;
      if (work.part + work.tile_in + work.tile_out + threadIdx.x == 0)
        g.spans[k] = make_int2(work.slot, work.parts);
      break;
    }
    first_slot = __shfl_sync(kFullWarp, end, 31);
  }
  return work;
}

struct WeightGradientKernel {
  void (*function)(WeightGradient);
  int threads, shared_bytes;
  int resident;  // blocks on one multiprocessor, if its shared memory holds them
  int tile_in, tile_out;
};

// For every GPU, type and shape.
WeightGradientKernel warp_weight_gradient(const pcops_sparse_weight_grad_args& a,
                                          const DeviceInfo& device);
// From Ampere on, for the half types.
WeightGradientKernel panel_weight_gradient(const pcops_sparse_weight_grad_args& a,
                                           const DeviceInfo& device);

}  // namespace pcops
