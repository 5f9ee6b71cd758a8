// Builds a plan in one cooperative launch: masks, a sort of the rows, and the tiles' records.
//
// A tile multiplies all its rows at every offset that one of them reads. A row's mask has a bit for
// each offset at which it has a neighbour. Rows are sorted by their mask's position in the Gray
// code, so that adjacent rows differ in few offsets, with the rarest offsets in the top bits, which
// cuts that waste from eightfold to about a third on LiDAR scans, and puts the costliest tiles
// first.
//
// The order need not be perfect. One pass across blocks sorts each segment of rows by a digest of
// the rank, and then each block sorts windows of the result in full.
#include "cuda/sparse_conv/plan.cuh"

#include <cooperative_groups.h>

namespace pcops {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / 32;
constexpr int kDigitBits = 9, kDigits = 1 << kDigitBits, kMaskBits = 3 * kDigitBits;
constexpr int kOwnRows = 4, kWindowRows = kThreads * kOwnRows;
constexpr int kSegmentWindows = 128;  // at most: each window reads the counts of all the others
constexpr int kBlockRows = 256;       // the fewest that are worth a block

struct Job {
  pcops_neighbor_table map;
  pcops_fault_flag fault;
  int32_t* plan;
  int fold, bits;  // a mask has `bits` bits, each of which stands for `fold` offsets
  int windows, segment_windows;
  uint2* unsorted;         // each row's mask; then its key, and its rank within digit and window
  uint2* sorted;           // (key, row)
  int* bit_counts;         // (blocks, 32)
  uint16_t* digit_counts;  // (windows, kDigits)
};

struct Shared {
  union {
    alignas(16) uint16_t cursors[kWarps][kDigits];
    uint2 items[kWindowRows];
  };
  int totals[kDigits], starts[kDigits];
  int warp_totals[kDigits / 32];
  int bit_counts[32];
  int key_bit[32];  // where each bit of a mask goes in a key
};

// Where in a window this thread's item `i` lies.
__device__ int own_place(int i) { return (warp_index() * kOwnRows + i) * 32 + lane_index(); }

__device__ void find_masks(const Job& job, Shared& shared) {
  const auto rows = static_cast<unsigned>(job.map.rows_out);
  const auto offsets = static_cast<int>(job.map.offsets);
  if (threadIdx.x < 32) shared.bit_counts[threadIdx.x] = 0;
  __syncthreads();
  int count = 0;
  for (unsigned first = (warp_index() * gridDim.x + blockIdx.x) * 32; first < rows;
       first += gridDim.x * kThreads) {
    const unsigned row = min(first + lane_index(), rows - 1);
    unsigned mask = 0, highest = 0;
#pragma unroll 1
    for (int part = 0; part < job.fold; part++) {
      const int32_t* entry = job.map.table + uint64_t{rows} * part + row;
#pragma unroll
      for (int bit = 0; bit < kMaskBits; bit++, entry += uint64_t{rows} * job.fold) {
        const unsigned input = bit * job.fold + part < offsets ? __ldg(entry) + 1U : 0;
        mask |= min(input, 1U) << bit;
        highest = max(highest, input);
      }
    }
    if (highest > job.map.rows_in) pcops_report(job.fault, PCOPS_FAULT_PAIR);
    if (first + lane_index() < rows) job.unsorted[row] = make_uint2(mask, 0);
    // A sample of the rows tells which offsets are rare.
#pragma unroll
    for (int lane = 0; lane < 32; lane += 4)
      count += __shfl_sync(kFullWarp, mask, lane) >> lane_index() & 1;
  }
  atomicAdd(&shared.bit_counts[lane_index()], count);
  __syncthreads();
  if (threadIdx.x < 32) {
    job.bit_counts[blockIdx.x * 32 + threadIdx.x] = shared.bit_counts[threadIdx.x];
    shared.bit_counts[threadIdx.x] = 0;
  }
}

__device__ void rank_bits(const Job& job, Shared& shared) {
  const int lane = lane_index();
  int count = 0;
#pragma unroll 5
  for (int i = threadIdx.x; i < gridDim.x * 32; i += kThreads) count += job.bit_counts[i];
  atomicAdd(&shared.bit_counts[lane], count);
  __syncthreads();
  const int bit = warp_index(), own = shared.bit_counts[bit], other = shared.bit_counts[lane];
  const unsigned commoner = __ballot_sync(kFullWarp, other > own || (other == own && lane < bit));
  if (lane == 0) shared.key_bit[bit] = __popc(commoner);
  __syncthreads();
}

// The Gray rank. Rows go in descending order of it.
__device__ unsigned key_of(unsigned mask, const Shared& shared) {
  unsigned key = 0;
#pragma unroll
  for (int bit = 0; bit < kMaskBits; bit++) key |= (mask >> bit & 1) << shared.key_bit[bit];
  for (int shift = 1; shift < 32; shift *= 2) key ^= key >> shift;
  return key;
}

// The mask behind a key, with its bits still in the key's order.
__device__ unsigned ranked_mask_of(unsigned key) { return key ^ (key >> 1); }

// Most keys are small, so a long one is cut down as a float is: to an exponent and four more bits.
__device__ unsigned digest_of(const Job& job, unsigned key) {
  const int exponent = job.bits <= kDigitBits ? 0 : max(27 - __clz(key), 0);
  return kDigits - 1 - (16 * exponent + (key >> exponent));
}

// Finds how many earlier items of a window share each one's digit, and leaves in `totals` how many
// have each digit.
__device__ void rank_digits(Shared& shared, const unsigned (&digits)[kOwnRows],
                            int (&ranks)[kOwnRows]) {
  const int lane = lane_index();
  uint16_t* cursors = shared.cursors[warp_index()];
  __syncthreads();
  for (int i = lane; i < kDigits / 8; i += 32) reinterpret_cast<uint4*>(cursors)[i] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) {
    unsigned equals = kFullWarp;
#pragma unroll
    for (int bit = 0; bit < kDigitBits; bit++) {
      const bool one = digits[i] & 1 << bit;
      const unsigned ones = __ballot_sync(kFullWarp, one);
      equals &= one ? ones : ~ones;
    }
    __syncwarp();
    ranks[i] = cursors[digits[i]] + __popc(equals & ((1U << lane) - 1));
    __syncwarp();
    if (equals >> lane == 1) cursors[digits[i]] = ranks[i] + 1;
  }
  __syncthreads();
  if (threadIdx.x < kDigits / 2) {
    unsigned two_sums = 0;
#pragma unroll 16
    for (auto& counts : shared.cursors) {
      unsigned& two = reinterpret_cast<unsigned*>(counts)[threadIdx.x];
      const unsigned two_counts = two;
      two = two_sums;
      two_sums += two_counts;
    }
    shared.totals[2 * threadIdx.x] = two_sums & 0xffff;
    shared.totals[2 * threadIdx.x + 1] = two_sums >> 16;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) ranks[i] += cursors[digits[i]];
}

// For the first kDigits threads: the sum of `totals` over the digits below the thread's own.
__device__ int items_below(Shared& shared) {
  const int digit = threadIdx.x % kDigits, lane = lane_index(), total = shared.totals[digit];
  const int sum = warp_inclusive_sum(total);
  if (threadIdx.x < kDigits && lane == 31) shared.warp_totals[digit / 32] = sum;
  __syncthreads();
  return sum - total + reduce_add(lane < digit / 32 ? shared.warp_totals[lane] : 0);
}

// Places past the last row get key 0, which keeps them last.
__device__ void count_digests(const Job& job, Shared& shared, int window) {
  uint2* items = job.unsorted + int64_t{window} * kWindowRows;
  const int64_t rows = job.map.rows_out - int64_t{window} * kWindowRows;
  unsigned keys[kOwnRows], digits[kOwnRows];
  int ranks[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) keys[i] = own_place(i) < rows ? items[own_place(i)].x : 0;
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) {
    keys[i] = key_of(keys[i], shared);
    digits[i] = digest_of(job, keys[i]);
  }
  rank_digits(shared, digits, ranks);
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) items[own_place(i)] = make_uint2(keys[i], ranks[i]);
  if (threadIdx.x < kDigits)
    job.digit_counts[window * kDigits + threadIdx.x] = shared.totals[threadIdx.x];
}

__device__ void move_by_digest(const Job& job, Shared& shared, int window) {
  constexpr int kPairs = kDigits / 2;
  const int first = window / job.segment_windows * job.segment_windows;
  const int last = min(first + job.segment_windows, job.windows), pair = threadIdx.x % kPairs;
  uint2 items[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) items[i] = job.unsorted[window * kWindowRows + own_place(i)];
  __syncthreads();
  if (threadIdx.x < kDigits) shared.totals[threadIdx.x] = shared.starts[threadIdx.x] = 0;
  __syncthreads();
  int totals[2] = {}, before[2] = {};
#pragma unroll 12
  for (int other = first + threadIdx.x / kPairs; other < last; other += kThreads / kPairs) {
    const auto counts =
        reinterpret_cast<const Pack<uint16_t, 2>*>(job.digit_counts)[other * kPairs + pair];
    for (int i = 0; i < 2; i++) {
      totals[i] += counts.at[i];
      before[i] += other < window ? counts.at[i] : 0;
    }
  }
  for (int i = 0; i < 2; i++) {
    atomicAdd(&shared.totals[2 * pair + i], totals[i]);
    atomicAdd(&shared.starts[2 * pair + i], before[i]);
  }
  __syncthreads();
  const int below = items_below(shared);
  if (threadIdx.x < kDigits) shared.starts[threadIdx.x] += first * kWindowRows + below;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) {
    job.sorted[shared.starts[digest_of(job, items[i].x)] + items[i].y] =
        make_uint2(items[i].x, window * kWindowRows + own_place(i));
  }
}

__device__ void sort_window(const Job& job, Shared& shared, int window) {
  uint2* sorted = job.sorted + window * kWindowRows;
  uint2 items[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) items[i] = sorted[own_place(i)];
  for (int shift = 0; shift < job.bits; shift += kDigitBits) {
    unsigned digits[kOwnRows];
    int ranks[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; i++) digits[i] = ~items[i].x >> shift & (kDigits - 1);
    rank_digits(shared, digits, ranks);
    const int below = items_below(shared);
    if (threadIdx.x < kDigits) shared.starts[threadIdx.x] = below;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnRows; i++) shared.items[shared.starts[digits[i]] + ranks[i]] = items[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnRows; i++) items[i] = shared.items[own_place(i)];
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; i++) sorted[own_place(i)] = items[i];
}

__device__ void write_group(const Job& job, const Shared& shared, unsigned group, uint2 item) {
  constexpr int kLoads = 8;
  const int offsets = static_cast<int>(job.map.offsets), lane = lane_index();
  const auto rows = static_cast<unsigned>(job.map.rows_out);
  const unsigned ranked = ranked_mask_of(item.x), any_ranked = reduce_or(ranked);
  const PlanTile<int32_t> tile(job.plan, offsets, group / kTileGroups);
  const int member = group % kTileGroups * kGroupRows + lane;
  tile.outputs()[member] = static_cast<int>(item.y + 1);
  for (int word = 0; word * 32 < offsets; word++) {
    // Lane j looks after offset j of this word.
    const int own = word * 32 + lane;
    const int key_bit = own < offsets ? shared.key_bit[own / job.fold] : 31;
    const int32_t* entries = job.map.table + uint64_t{rows} * (word * 32) + item.y;
    int32_t* inputs = tile.inputs(word * 32) + member;
    unsigned mask = 0;
    for (unsigned candidates = __ballot_sync(kFullWarp, any_ranked >> key_bit & 1);
         candidates != 0;) {
      int found[kLoads];
      unsigned left = candidates;
#pragma unroll
      for (int i = 0; i < kLoads; i++, left &= left - 1) {
        const unsigned j = __ffs(left) - 1;
        const bool reads = ranked >> __shfl_sync(kFullWarp, key_bit, j) & 1;
        found[i] = left != 0 && reads ? __ldg(entries + uint64_t{rows} * j) : -1;
      }
#pragma unroll
      for (int i = 0; i < kLoads; i++, candidates &= candidates - 1) {
        if (!__any_sync(kFullWarp, found[i] != -1)) continue;
        const int j = __ffs(candidates) - 1;
        inputs[j * kTileRows] = static_cast<int>(found[i] + 1U);
        mask |= 1U << j;
      }
    }
    if (lane == 0) tile.masks(word)[group % kTileGroups] = static_cast<int>(mask);
  }
}

__device__ void write_groups(const Job& job, const Shared& shared) {
  const auto groups =
      static_cast<unsigned>(pcops_ceil_div(job.map.rows_out, kTileRows) * kTileGroups);
  const auto item_of = [&](unsigned group) {
    return group < groups ? job.sorted[group * kGroupRows + lane_index()] : uint2{};
  };
  unsigned group = warp_index() * gridDim.x + blockIdx.x;
  for (uint2 next = item_of(group); group < groups; group += gridDim.x * kWarps) {
    const uint2 item = next;
    next = item_of(group + gridDim.x * kWarps);
    write_group(job, shared, group, item);
  }
}

__global__ void __launch_bounds__(kThreads, 1) build_plan(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  const auto grid = cooperative_groups::this_grid();
  const auto each_window = [&](auto step) {
    for (int window = blockIdx.x; window < job.windows; window += gridDim.x) step(window);
    grid.sync();
  };
  find_masks(job, shared);
  grid.sync();
  rank_bits(job, shared);
  each_window([&](int window) { count_digests(job, shared, window); });
  each_window([&](int window) { move_by_digest(job, shared, window); });
  if (job.bits > kDigitBits) each_window([&](int window) { sort_window(job, shared, window); });
  write_groups(job, shared);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_sparse_plan_cuda(pcops_context* ctx,
                                               const pcops_sparse_derive_args* a) {
  using namespace pcops;
  const int64_t rows = a->map.rows_out;
  const auto blocks = static_cast<unsigned>(
      pcops_min(pcops_ceil_div(rows, kBlockRows), device_info(ctx).multiprocessors));
  Job job = {a->map, ctx->fault, a->out};
  job.fold = static_cast<int>(pcops_ceil_div(a->map.offsets, kMaskBits));
  job.bits = static_cast<int>(pcops_ceil_div(a->map.offsets, job.fold));
  job.windows = static_cast<int>(pcops_ceil_div(rows, kWindowRows));
  job.segment_windows =
      static_cast<int>(pcops_ceil_div(job.windows, pcops_ceil_div(job.windows, kSegmentWindows)));
  const int64_t places = int64_t{job.windows} * kWindowRows;
  PCOPS_TRY_ALLOCATE(ctx, job.unsorted,
                     2 * places + blocks * 32 / 2 + int64_t{job.windows} * kDigits / 4);
  job.sorted = job.unsorted + places;
  job.bit_counts = reinterpret_cast<int*>(job.sorted + places);
  job.digit_counts = reinterpret_cast<uint16_t*>(job.bit_counts + blocks * 32);
  return launch(ctx, build_plan, {blocks, kThreads, 0, kCooperative}, job);
}
