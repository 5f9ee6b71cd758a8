// Inverts an index that fits into the registers of one wave of blocks, in one cooperative launch.
//
// It is a stable LSD radix sort. In each pass a block sorts its own tile by the digit, the grid
// scans the blocks' counts of each digit, and each block copies its runs to their places. CUB's
// sort takes ten launches for this, and their latency is most of its time at these sizes.
#include <cooperative_groups.h>

#include "cuda/base/invert_index_wave.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kMostItems = 16;  // of a thread
constexpr int kMostBits = 10, kMostDigits = 1 << kMostBits;
constexpr int kDigitsPerThread = kMostDigits / kThreads;
constexpr int kMostBlocks = 160;

struct Sort {
  GroupedIndex index;
  InverseIndex out;
  int items, passes, bits;
  uint2* pairs;  // (count): targets and entries between passes
  uint32_t*
      counts;  // (digits, blocks + 1): each block's count, then those before it; and the total
};

struct Shared {
  union {
    uint16_t places[kWarps][kMostDigits];  // of each warp's first item with a digit, in the tile
    uint2 tile[kThreads * kMostItems];
  };
  uint32_t offsets[kMostDigits];  // from a place in the tile to the place in the whole
  uint32_t warp_totals[kWarps];
};

// Replaces each value by the sum of all before it, through the block. Needs a barrier before the
// next call.
__device__ void scan_block(uint32_t (&values)[kDigitsPerThread], Shared& shared) {
  uint32_t own = 0;
  for (const uint32_t value : values) own += value;
  const uint32_t through = warp_inclusive_sum(own);
  if (lane_index() == 31) shared.warp_totals[warp_index()] = through;
  __syncthreads();
  uint32_t before = through - own +
                    reduce_add(lane_index() < warp_index() ? shared.warp_totals[lane_index()] : 0);
  for (uint32_t& value : values) {
    before += value;
    value = before - value;
  }
}

// The lanes, out of `lanes`, whose digit is this one's.
__device__ unsigned lanes_with(uint32_t digit, int bits, unsigned lanes) {
#pragma unroll
  for (int bit = 0; bit < kMostBits; bit++) {
    if (bit >= bits) break;
    const bool set = digit >> bit & 1;
    const unsigned others = __ballot_sync(kFullWarp, set);
    lanes &= set ? others : ~others;
  }
  return lanes;
}

// A warp for each digit turns the blocks' counts into their running sums.
__device__ void scan_counts(const Sort& s) {
  for (int digit = warp_index() * gridDim.x + blockIdx.x; digit < 1 << s.bits;
       digit += gridDim.x * kWarps) {
    uint32_t* row = s.counts + digit * (gridDim.x + 1);
    uint32_t counts[kMostBlocks / 32], before = 0;
#pragma unroll
    for (int i = 0; i < kMostBlocks / 32; i++) {
      const int block = i * 32 + lane_index();
      counts[i] = block < gridDim.x ? row[block] : 0;
    }
#pragma unroll
    for (int i = 0; i < kMostBlocks / 32; i++) {
      const int block = i * 32 + lane_index();
      const uint32_t through = before + warp_inclusive_sum(counts[i]);
      if (block < gridDim.x) row[block] = through - counts[i];
      before = from_lane(through, 31);
    }
    if (lane_index() == 0) row[gridDim.x] = before;
  }
}

template <typename Index>
__device__ void load_entries(const Sort& s, int first, uint2 (&items)[kMostItems],
                             pcops_fault_flag fault) {
  Index loaded[kMostItems];
#pragma unroll
  for (int i = 0; i < kMostItems; i++) {
    const bool exists = i < s.items && first + 32 * i < s.out.count;
    loaded[i] = exists ? static_cast<const Index*>(s.index.idx.data)[first + 32 * i] : -1;
  }
#pragma unroll
  for (int i = 0; i < kMostItems; i++) {
    if (i < s.items)
      items[i] = make_uint2(target_of(s.index, first + 32 * i, loaded[i], fault), first + 32 * i);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    sort_entries(const Sort s, const pcops_fault_flag fault) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const auto grid = cooperative_groups::this_grid();
  const int tile_start = blockIdx.x * kThreads * s.items,
            tile_size = min(kThreads * s.items, s.out.count - tile_start);
  // A warp takes adjacent items, 32 at a time.
  const int first = tile_start + warp_index() * 32 * s.items + lane_index();
  const int digits = 1 << s.bits, own_digit = threadIdx.x * kDigitsPerThread;
  uint16_t* places = shared.places[warp_index()];
  const auto exists = [&](int i) { return i < s.items && first + 32 * i < s.out.count; };

  for (int pass = 0; pass < s.passes; pass++) {
    const auto digit_of = [&](uint2 item) { return item.x >> pass * s.bits & (digits - 1); };
    uint2 items[kMostItems] = {};
    if (pass > 0) {
      grid.sync();
#pragma unroll
      for (int i = 0; i < kMostItems; i++) {
        if (exists(i)) items[i] = s.pairs[first + 32 * i];
      }
    } else if (s.index.idx.dtype == PCOPS_I64) {
      load_entries<int64_t>(s, first, items, fault);
    } else {
      load_entries<int32_t>(s, first, items, fault);
    }

    // Each item's rank among the warp's items with its digit.
    for (int digit = lane_index(); digit < digits; digit += 32) places[digit] = 0;
    int ranks[kMostItems];
#pragma unroll
    for (int i = 0; i < kMostItems; i++) {
      if (i >= s.items) break;
      const uint32_t digit = digit_of(items[i]);
      const unsigned same = lanes_with(digit, s.bits, __ballot_sync(kFullWarp, exists(i)));
      __syncwarp();
      ranks[i] = places[digit] + count_below(same);
      __syncwarp();
      if (same >> lane_index() == 1) places[digit] = ranks[i] + 1;
    }
    __syncthreads();

    uint32_t starts[kDigitsPerThread] = {};
#pragma unroll
    for (int j = 0; j < kDigitsPerThread; j++) {
      if (own_digit + j >= digits) break;
      for (auto& warp : shared.places) {
        const uint32_t count = warp[own_digit + j];
        warp[own_digit + j] = starts[j];
        starts[j] += count;
      }
      s.counts[(own_digit + j) * (gridDim.x + 1) + blockIdx.x] = starts[j];
    }
    scan_block(starts, shared);
#pragma unroll
    for (int j = 0; j < kDigitsPerThread; j++) shared.offsets[own_digit + j] = starts[j];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kMostItems; i++) {
      if (exists(i)) ranks[i] += places[digit_of(items[i])] + shared.offsets[digit_of(items[i])];
    }
    grid.sync();
#pragma unroll
    for (int i = 0; i < kMostItems; i++) {
      if (exists(i)) shared.tile[ranks[i]] = items[i];
    }
    scan_counts(s);
    grid.sync();

    uint32_t totals[kDigitsPerThread] = {}, earlier[kDigitsPerThread] = {};
#pragma unroll
    for (int j = 0; j < kDigitsPerThread; j++) {
      const uint32_t* row = s.counts + (own_digit + j) * (gridDim.x + 1);
      if (own_digit + j < digits) earlier[j] = row[blockIdx.x], totals[j] = row[gridDim.x];
    }
    scan_block(totals, shared);
#pragma unroll
    for (int j = 0; j < kDigitsPerThread; j++)
      shared.offsets[own_digit + j] = totals[j] + earlier[j] - starts[j];
    __syncthreads();
#pragma unroll 4
    for (int place = threadIdx.x; place < tile_size; place += kThreads) {
      const uint2 item = shared.tile[place];
      const uint32_t to = shared.offsets[digit_of(item)] + place;
      if (pass + 1 < s.passes) {
        s.pairs[to] = item;
      } else {
        s.out.targets[to] = item.x;
        s.out.order[to] = static_cast<int32_t>(item.y);
      }
    }
  }
}

int most_blocks(const DeviceInfo& device) { return min(device.multiprocessors, kMostBlocks); }

}  // namespace

bool fits_one_wave(int64_t count, const DeviceInfo& device) {
  return sizeof(Shared) <= device.shared_bytes &&
         count <= int64_t{most_blocks(device)} * kThreads * kMostItems;
}

pcops_status sort_in_one_wave(pcops_context* ctx, const GroupedIndex& index,
                              const InverseIndex& inverse, int key_bits, uint2* pairs) {
  // Few blocks wait less for one another.
  constexpr int kLeastItems = 4;
  const int items = pcops_max(
      pcops_ceil_div(inverse.count, most_blocks(device_info(ctx)) * kThreads), kLeastItems);
  const unsigned blocks = blocks_for(inverse.count, items * kThreads);
  const int passes = pcops_ceil_div(key_bits, kMostBits), bits = pcops_ceil_div(key_bits, passes);
  Sort sort = {index, inverse, items, passes, bits, pairs};
  PCOPS_TRY_ALLOCATE(ctx, sort.counts, (blocks + 1) << bits);
  return launch(ctx, sort_entries, {blocks, kThreads, sizeof(Shared), kCooperative}, sort,
                ctx->fault);
}

}  // namespace pcops
