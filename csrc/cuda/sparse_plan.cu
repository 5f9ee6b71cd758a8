// Builds a plan in one cooperative launch: masks, a radix sort of the rows, and the tiles' records.
//
// A tile multiplies all its rows at every offset that one of them reads. Rows are sorted by the
// Gray rank of their mask, with the rarest offsets in the top bits, which cuts that waste from
// eightfold to about a third on LiDAR scans, and puts the costliest tiles first.
#include "cuda/sparse_plan.cuh"

#include <cooperative_groups.h>

#include "cuda/knob.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / 32;
constexpr int kDigitBits = 9, kDigits = 1 << kDigitBits, kMaskBits = 3 * kDigitBits;
constexpr int kSortRows = 4096;  // the fewest that are worth a block
constexpr int kBatch = 4;        // loads in flight per thread while sorting

struct Job {
  pcops_neighbor_table map;
  pcops_fault_flag fault;
  int32_t* plan;
  int fold, bits;  // a mask has `bits` bits, each of which stands for `fold` offsets
  int sorters, warp_rows, segment;
  uint2* items[2];    // (mask or key, row)
  int* bit_counts;    // (blocks, 32)
  int* digit_counts;  // (sorters, kDigits)
};

struct Shared {
  int cursors[kWarps][kDigits];
  int totals[kDigits], before[kDigits];
  int warp_totals[kDigits / 32];
  int bit_counts[32];
  int key_bit[32];  // where each bit of a mask goes in a key
};

__device__ int lane_index() { return threadIdx.x % 32; }
__device__ int warp_index() { return threadIdx.x / 32; }

__device__ void find_masks(const Job& job, Shared& shared) {
  const int64_t rows = job.map.rows_out;
  int count = 0;
  for (int64_t row = thread_index(); row - lane_index() < rows; row += thread_count()) {
    unsigned mask = 0;
    bool bad = false;
    for (int first = 0; first < job.fold; first++) {
#pragma unroll
      for (int bit = 0; bit < kMaskBits; bit++) {
        const int k = bit * job.fold + first;
        const int input =
            row < rows && k < job.map.offsets ? __ldg(job.map.table + k * rows + row) : -1;
        mask |= unsigned{input != -1} << bit;
        bad |= input + 1U > static_cast<unsigned>(job.map.rows_in);
      }
    }
    if (bad) pcops_report(job.fault, PCOPS_FAULT_PAIR);
    if (row < rows) job.items[0][row] = make_uint2(mask, static_cast<unsigned>(row));
#pragma unroll
    for (int bit = 0; bit < kMaskBits; bit++) {
      const int rows_with_bit = __popc(__ballot_sync(kFullWarp, mask >> bit & 1));
      if (bit == lane_index()) count += rows_with_bit;
    }
  }
  if (threadIdx.x < 32) shared.bit_counts[threadIdx.x] = 0;
  __syncthreads();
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
  for (int i = threadIdx.x; i < gridDim.x * 32; i += kThreads) count += job.bit_counts[i];
  atomicAdd(&shared.bit_counts[lane], count);
  __syncthreads();
  if (threadIdx.x < 32) {
    const int own = shared.bit_counts[lane];
    int commoner = 0;
    for (int bit = 0; bit < job.bits; bit++) {
      const int other = shared.bit_counts[bit];
      commoner += other > own || (other == own && bit < lane);
    }
    shared.key_bit[lane] = lane < job.bits ? commoner : lane;
  }
  __syncthreads();
}

// The complement of the Gray rank, so that an ascending sort starts with the rare offsets.
__device__ unsigned key_of(unsigned mask, const Shared& shared) {
  unsigned key = 0;
#pragma unroll
  for (int bit = 0; bit < kMaskBits; bit++) key |= (mask >> bit & 1) << shared.key_bit[bit];
  for (int shift = 1; shift < 32; shift *= 2) key ^= key >> shift;
  return ~key;
}

// The mask behind a key, with its bits still in the key's order.
__device__ unsigned ranked_mask_of(unsigned key) { return ~key ^ (~key >> 1); }

// Walks this warp's rows in order, calling visit(item, cursor) with a cursor that counts up from
// its digit's entry in `cursors`.
template <typename Prepare, typename Visit>
__device__ void walk(const Job& job, const uint2* items, int shift, int* cursors, Prepare prepare,
                     Visit visit) {
  const int lane = lane_index();
  const int64_t begin = (int64_t{blockIdx.x} * kWarps + warp_index()) * job.warp_rows;
  const int64_t end = pcops_min(begin + job.warp_rows, job.map.rows_out);
  for (int64_t first = begin; first < end; first += 32 * kBatch) {
    uint2 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) batch[i] = items[pcops_min(first + 32 * i + lane, end - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const bool exists = first + 32 * i + lane < end;
      const uint2 item = prepare(batch[i]);
      const unsigned digit = item.x >> shift & (kDigits - 1);
      unsigned equals = __ballot_sync(kFullWarp, exists);
#pragma unroll
      for (int bit = 0; bit < kDigitBits; bit++) {
        const unsigned ones = __ballot_sync(kFullWarp, digit >> bit & 1);
        equals &= digit >> bit & 1 ? ones : ~ones;
      }
      const int cursor = cursors[digit] + __popc(equals & ((1U << lane) - 1));
      __syncwarp();
      if (exists && equals >> lane == 1) cursors[digit] = cursor + 1;
      __syncwarp();
      if (exists) visit(item, cursor);
    }
  }
}

// Leaves in each warp's cursors how many rows of each digit the block's earlier warps hold.
__device__ void count_digits(const Job& job, Shared& shared, const uint2* items, int pass) {
  int* cursors = shared.cursors[warp_index()];
  for (int digit = lane_index(); digit < kDigits; digit += 32) cursors[digit] = 0;
  __syncwarp();
  const auto prepare = [&](uint2 item) {
    return pass == 0 ? make_uint2(key_of(item.x, shared), item.y) : item;
  };
  walk(job, items, pass * kDigitBits, cursors, prepare, [](uint2, int) {});
  __syncthreads();
  if (threadIdx.x >= kDigits) return;
  int sum = 0;
#pragma unroll 8
  for (int warp = 0; warp < kWarps; warp++) {
    const int count = shared.cursors[warp][threadIdx.x];
    shared.cursors[warp][threadIdx.x] = sum;
    sum += count;
  }
  job.digit_counts[blockIdx.x * kDigits + threadIdx.x] = sum;
  shared.totals[threadIdx.x] = shared.before[threadIdx.x] = 0;
}

// Leaves in `before` where this block's first row of each digit goes.
__device__ void place_digits(const Job& job, Shared& shared) {
  const int digit = threadIdx.x % kDigits, lane = lane_index();
  const int first = blockIdx.x / job.segment * job.segment,
            last = min(first + job.segment, job.sorters);
  int total = 0, before = 0;
#pragma unroll 16
  for (int block = first + threadIdx.x / kDigits; block < last; block += kThreads / kDigits) {
    const int count = job.digit_counts[block * kDigits + digit];
    total += count;
    before += block < blockIdx.x ? count : 0;
  }
  atomicAdd(&shared.totals[digit], total);
  atomicAdd(&shared.before[digit], before);
  __syncthreads();
  int sum = total = shared.totals[digit];
  for (int step = 1; step < 32; step *= 2) {
    const int lower = __shfl_up_sync(kFullWarp, sum, step);
    if (lane >= step) sum += lower;
  }
  if (threadIdx.x < kDigits && lane == 31) shared.warp_totals[digit / 32] = sum;
  __syncthreads();
  sum += __reduce_add_sync(kFullWarp, lane < digit / 32 ? shared.warp_totals[lane] : 0);
  if (threadIdx.x < kDigits) shared.before[digit] += sum - total + first * kWarps * job.warp_rows;
  __syncthreads();
}

__device__ void move_rows(const Job& job, Shared& shared, const uint2* from, uint2* to, int pass) {
  const int shift = pass * kDigitBits;
  const auto prepare = [&](uint2 item) {
    return pass == 0 ? make_uint2(key_of(item.x, shared), item.y) : item;
  };
  walk(job, from, shift, shared.cursors[warp_index()], prepare, [&](uint2 item, int cursor) {
    to[shared.before[item.x >> shift & (kDigits - 1)] + cursor] = item;
  });
}

__device__ void write_group(const Job& job, const Shared& shared, const uint2* items,
                            int64_t group) {
  constexpr int kLoads = 16;
  const int offsets = static_cast<int>(job.map.offsets), lane = lane_index();
  const int64_t rows = job.map.rows_out, position = group * kGroupRows + lane;
  const uint2 item = position < rows ? items[position] : make_uint2(~0U, ~0U);
  const unsigned ranked = ranked_mask_of(item.x);
  const PlanTile<int32_t> tile(job.plan, offsets, group / kTileGroups);
  const int member = static_cast<int>(position % kTileRows);
  tile.outputs()[member] = static_cast<int>(item.y + 1);
  for (int word = 0; word * 32 < offsets; word++) {
    // Lane j looks after offset j of this word.
    const int own = word * 32 + lane;
    const int key_bit = own < offsets ? shared.key_bit[own / job.fold] : 31;
    unsigned candidates =
        __ballot_sync(kFullWarp, __reduce_or_sync(kFullWarp, ranked) >> key_bit & 1);
    unsigned mask = 0;
    while (candidates != 0) {
      int inputs[kLoads];
      unsigned left = candidates;
#pragma unroll
      for (int i = 0; i < kLoads; i++, left &= left - 1) {
        const int j = __ffs(left) - 1;
        const bool reads = ranked >> __shfl_sync(kFullWarp, key_bit, j) & 1;
        inputs[i] =
            left != 0 && reads ? __ldg(job.map.table + (word * 32 + j) * rows + item.y) : -1;
      }
#pragma unroll
      for (int i = 0; i < kLoads; i++, candidates &= candidates - 1) {
        if (!__any_sync(kFullWarp, inputs[i] != -1)) continue;
        const int j = __ffs(candidates) - 1;
        tile.inputs(word * 32 + j)[member] = static_cast<int>(inputs[i] + 1U);
        mask |= 1U << j;
      }
    }
    if (lane == 0) tile.masks(word)[group % kTileGroups] = static_cast<int>(mask);
  }
}

__global__ void __launch_bounds__(kThreads, 1) build_plan(const __grid_constant__ Job job) {
  extern __shared__ int4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const auto grid = cooperative_groups::this_grid();
  find_masks(job, shared);
  grid.sync();
  rank_bits(job, shared);
  int pass = 0;
  for (; pass * kDigitBits < job.bits; pass++) {
    if (blockIdx.x < job.sorters) count_digits(job, shared, job.items[pass % 2], pass);
    grid.sync();
    if (blockIdx.x < job.sorters) {
      place_digits(job, shared);
      move_rows(job, shared, job.items[pass % 2], job.items[1 - pass % 2], pass);
    }
    grid.sync();
  }
  const int64_t groups = pcops_ceil_div(job.map.rows_out, kTileRows) * kTileGroups;
  for (int64_t group = warp_index() * gridDim.x + blockIdx.x; group < groups;
       group += thread_count() / 32) {
    write_group(job, shared, job.items[pass % 2], group);
  }
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_sparse_plan_cuda(pcops_context* ctx,
                                               const pcops_sparse_derive_args* a) {
  using namespace pcops;
  const int64_t rows = a->map.rows_out;
  const auto blocks =
      static_cast<unsigned>(pcops_min(pcops_ceil_div(rows, 256), device_info(ctx).multiprocessors));
  Job job = {a->map, ctx->fault, a->out};
  job.fold = static_cast<int>(pcops_ceil_div(a->map.offsets, kMaskBits));
  job.bits = static_cast<int>(pcops_ceil_div(a->map.offsets, job.fold));
  job.warp_rows =
      static_cast<int>(pcops_round_up(pcops_ceil_div(rows, blocks), kSortRows) / kWarps);
  job.sorters = static_cast<int>(pcops_ceil_div(rows, int64_t{job.warp_rows} * kWarps));
  job.segment = knob("SEGMENT", job.sorters);
  PCOPS_SCRATCH(ctx, job.items[0], 2 * rows + blocks * (32 + kDigits) / 2);
  job.items[1] = job.items[0] + rows;
  job.bit_counts = reinterpret_cast<int*>(job.items[1] + rows);
  job.digit_counts = job.bit_counts + blocks * 32;
  return launch(ctx, build_plan, {blocks, kThreads, sizeof(Shared), 1, true}, job);
}
