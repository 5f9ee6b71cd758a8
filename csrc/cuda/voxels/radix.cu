// Numbers distinct voxels by sorting their places in the bounding box, one 32-bit word at a time.
#include "common/voxels/radix.h"
#include "cuda/base/sort.cuh"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kBatch = 4;  // loads in flight per thread

__global__ void __launch_bounds__(kThreads) find_box(pcops_voxel_box_args a) {
  __shared__ int block[8];
  if (threadIdx.x < 8) block[threadIdx.x] = INT32_MAX;
  __syncthreads();
  int own[8];
#pragma unroll
  for (int& word : own) word = INT32_MAX;
#pragma unroll 4
  for (int64_t row = thread_index(); row < a.rows; row += thread_count()) {
    const voxel v = voxel_load(a.coords, row);
    if (!voxel_valid(v)) continue;
#pragma unroll
    for (int i = 0; i < 8; i++) own[i] = min(own[i], i < 4 ? v.at[i % 4] : ~v.at[i % 4]);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int least = reduce_min(own[i]);
    if (lane_index() == 0) atomicMin(block + i, least);
  }
  __syncthreads();
  if (threadIdx.x < 8) atomicMin(a.box + threadIdx.x, block[threadIdx.x]);
}

struct Sort {
  pcops_voxel_sort_args a;
  uint64_t cells;         // of the box, and the key of a row outside it
  const uint32_t* words;  // the last that were sorted by
  const int32_t* order;

  __device__ uint64_t key_of(int64_t row) const { return place_in_box(&a, cells, row); }

  __device__ uint64_t sorted_key(int64_t place) const {
    return cells >> 32 == 0 ? words[place] : key_of(order[place]);
  }
};

// The keys' low words in the rows' own order, or their high words in the order so far.
__global__ void __launch_bounds__(kThreads)
    list_words(const __grid_constant__ Sort sort, uint32_t* words, int32_t* rows) {
  const int64_t place = thread_index();
  if (place >= sort.a.rows) return;
  const int32_t row = sort.order ? sort.order[place] : static_cast<int32_t>(place);
  words[place] = static_cast<uint32_t>(sort.key_of(row) >> (sort.order ? 32 : 0));
  rows[place] = row;
}

// Each warp takes one stretch of the order. It counts the runs that start there in one launch, and
// numbers them in the next.
template <bool kWrite>
__global__ void __launch_bounds__(kThreads)
    number_runs(const __grid_constant__ Sort sort, int64_t stretch, int* counts) {
  const int lane = lane_index(), warp = blockIdx.x * kWarps + warp_index();
  int count = 0;
  if (kWrite) {
    for (int earlier = lane; earlier < warp; earlier += 32) count += counts[earlier];
    count = reduce_add(count);
  }
  const int64_t begin = warp * stretch, end = pcops_min(begin + stretch, sort.a.rows);
  uint64_t carried = begin > 0 && begin < end ? sort.sorted_key(begin - 1) : sort.cells;
  for (int64_t first = begin + lane; first - lane < end; first += 32 * kBatch) {
    uint64_t keys[kBatch];
    int32_t rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      keys[i] = first + 32 * i < end ? sort.sorted_key(first + 32 * i) : sort.cells;
      rows[i] = kWrite && first + 32 * i < end ? sort.order[first + 32 * i] : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const uint64_t below = __shfl_up_sync(kFullWarp, keys[i], 1);
      const bool starts = keys[i] != sort.cells && keys[i] != (lane == 0 ? carried : below);
      const unsigned started = __ballot_sync(kFullWarp, starts);
      const int number = count + __popc(started << (31 - lane)) - 1;
      if (rows[i] >= 0) sort.a.numbers[rows[i]] = keys[i] == sort.cells ? -1 : number;
      if (kWrite && starts) sort.a.firsts[number] = rows[i];
      count += __popc(started);
      carried = __shfl_sync(kFullWarp, keys[i], 31);
    }
  }
  if (!kWrite && lane == 0) counts[warp] = count;
  if (kWrite && lane == 0 && warp == gridDim.x * kWarps - 1) *sort.a.count = count;
}

}  // namespace

extern "C" pcops_status pcops_voxel_box_cuda(pcops_context* ctx, const pcops_voxel_box_args* a) {
  PCOPS_TRY(fill_bytes(ctx, a->box, 0x7f, 8 * sizeof *a->box));
  const unsigned blocks =
      min(blocks_for(a->rows, kBatch * kThreads), 8U * device_info(ctx).multiprocessors);
  return launch(ctx, find_box, {blocks, kThreads}, *a);
}

extern "C" pcops_status pcops_voxel_sort_cuda(pcops_context* ctx, const pcops_voxel_sort_args* a) {
  constexpr int64_t kMostWarps = 8192;
  Sort sort = {*a, 1, nullptr, nullptr};
  for (int i = 0; i < 4; i++) sort.cells *= int64_t{a->high[i]} - a->low[i] + 1;
  uint32_t* words;
  int32_t* order;
  int* counts;
  PCOPS_TRY_ALLOCATE(ctx, words, a->rows);
  PCOPS_TRY_ALLOCATE(ctx, order, a->rows);
  PCOPS_TRY_ALLOCATE(ctx, counts, kMostWarps + kWarps);
  // The outputs hold the sort's input meanwhile.
  auto* unsorted = reinterpret_cast<uint32_t*>(a->numbers);
  for (int bits = 64 - __builtin_clzll(sort.cells); bits > 0; bits -= 32) {
    PCOPS_TRY(launch(ctx, list_words, {blocks_for(a->rows, kThreads), kThreads}, sort, unsorted,
                     a->firsts));
    PCOPS_TRY(sort_pairs(ctx, unsorted, a->firsts, words, order, a->rows, 0, min(bits, 32)));
    sort.words = words, sort.order = order;
  }
  const int64_t stretch = pcops_round_up(a->rows / kMostWarps + 1, 32 * kBatch);
  const Shape shape = {blocks_for(a->rows, stretch * kWarps), kThreads};
  PCOPS_TRY(launch(ctx, number_runs<false>, shape, sort, stretch, counts));
  return launch(ctx, number_runs<true>, shape, sort, stretch, counts);
}

}  // namespace pcops
