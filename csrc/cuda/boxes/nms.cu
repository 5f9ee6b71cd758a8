// Non-maximum suppression, a batch of boxes at a time, so that its scratch does not grow with them.
// One launch compares the batch with itself and with the boxes kept so far; a second settles it.
#include "cuda/boxes/pairs.cuh"

namespace pcops {
namespace {

using Args = pcops_box_nms_args;

constexpr int kBatch = 4096, kRows = kTilePairs / kTileColumns, kSettleThreads = 1024;

struct Batch {
  int64_t first;
  int size;
  // (kBatch / 32, kBatch): bit i of word (w, j) says that box 32 w + i, if kept, suppresses box j.
  // Only the words up to j's own are written.
  uint32_t* beaten_by;
  uint32_t* removed;  // (kBatch): suppressed from an earlier batch
  pcops_fault_flag fault;
};

__device__ int64_t row_at(const Args& a, const Batch& batch, int i) {
  return i < batch.size ? nms_row(&a, batch.first + i, batch.fault) : -1;
}

// A tile's columns are boxes of the batch. Its rows are earlier ones of the batch in the first
// `inner` rows of the grid; the rest of the grid shares out the boxes that are already kept.
template <typename T>
__global__ void __launch_bounds__(kTileThreads, 3)
    compare(const Args a, const Batch batch, int inner) {
  __shared__ PairTile<T> tile;
  __shared__ uint32_t words[kRows / 32][kTileColumns];
  static_assert(sizeof words == kTileThreads * sizeof(uint32_t));
  const int64_t kept = batch.first == 0 ? 0 : *a.count;
  const int y = static_cast<int>(blockIdx.y), left = static_cast<int>(blockIdx.x) * kTileColumns;
  const bool within = y < inner;
  const int64_t begin = (within ? y : y - inner) * kRows;
  if (kept == a.max_keep || begin >= (within ? left + kTileColumns : kept)) return;

  const int i = static_cast<int>(threadIdx.x), c = i % kTileColumns, w = i / kTileColumns;
  words[w][c] = 0;
  if (w == 1) tile.columns[c] = Circle<T>::of(a.format, a.boxes, row_at(a, batch, left + c));
  const int64_t end = within ? begin + 1 : kept, step = within ? 1 : (gridDim.y - inner) * kRows;
  for (int64_t top = begin; top < end; top += step) {
    if (i < kRows) {
      const int64_t row = within           ? row_at(a, batch, static_cast<int>(top) + i)
                          : top + i < kept ? a.keep[top + i]
                                           : -1;
      tile.rows[i] = Circle<T>::of(a.format, a.boxes, row);
    }
    const int lead = within ? left - static_cast<int>(top) : kRows;
    const auto is_earlier = [&](int r, int column) { return r < lead + column; };
    tile.sift(kRows, kTileColumns, is_earlier, [&](int r, int column) {
      const int better = tile.rows[r].row, worse = tile.columns[column].row;
      if (!nms_same_group(&a, better, worse)) return;
      const double iou =
          Box(a.format, a.boxes, better).overlap(Box(a.format, a.boxes, worse), true);
      if (nms_suppresses(&a, iou)) atomicOr(&words[r / 32][column], 1U << r % 32);
    });
  }
  if (within) {
    batch.beaten_by[(begin / 32 + w) * kBatch + left + c] = words[w][c];
  } else if (words[w][c] != 0) {
    batch.removed[left + c] = 1;
  }
}

// A box is kept if no kept box before it suppresses it. That rule has one solution, by induction on
// the order, and applying it to all boxes at once reaches it in as many rounds as the longest chain
// of suppressions has links: a handful, where going box by box takes a step for each.
__global__ void __launch_bounds__(kSettleThreads) settle(const Args a, const Batch batch) {
  __shared__ __align__(16) uint32_t kept[kBatch / 32];
  int64_t count = batch.first == 0 ? 0 : *a.count;
  __syncthreads();
  for (int base = 0; base < batch.size && count < a.max_keep; base += kSettleThreads) {
    const int j = base + static_cast<int>(threadIdx.x), first_word = base / 32;
    const int64_t row = row_at(a, batch, j);
    uint32_t lost = row < 0 || (batch.first > 0 && batch.removed[j] != 0);
    batch.removed[j] = 0;
    const uint32_t* column = batch.beaten_by + j;
    uint32_t rivals[32];
    if (lost == 0) {
#pragma unroll 32
      for (int w = 0; w < first_word; w++) lost |= column[w * kBatch] & kept[w];
    }
#pragma unroll
    for (int w = 0; w < 32; w++) {
      rivals[w] = lost == 0 && w <= warp_index() ? column[(first_word + w) * kBatch] : 0;
    }

    bool keep = lost == 0;
    for (bool changed = true; changed;) {
      const unsigned word = __ballot_sync(kFullWarp, keep);
      if (lane_index() == 0) kept[first_word + warp_index()] = word;
      __syncthreads();
      uint32_t beaten = lost;
#pragma unroll
      for (int w = 0; w < 32; w++) beaten |= rivals[w] & kept[first_word + w];
      changed = __syncthreads_or(keep != (beaten == 0));
      keep = beaten == 0;
    }

    const int ones = __popc(kept[first_word + lane_index()]);
    const int64_t place = count + warp_sum(lane_index() < warp_index() ? ones : 0) +
                          count_below(kept[first_word + warp_index()]);
    if (keep && place < a.max_keep) a.keep[place] = row;
    count = pcops_min(count + warp_sum(ones), a.max_keep);
  }
  if (threadIdx.x == 0) *a.count = count;
  if (batch.first + batch.size < a.n) return;
  for (int64_t i = count + threadIdx.x; i < a.max_keep; i += kSettleThreads) a.keep[i] = -1;
}

template <typename T>
pcops_status suppress(pcops_context* ctx, const Args& a) {
  Batch batch = {0, 0, nullptr, nullptr, ctx->fault};
  const int64_t words = pcops_round_up(pcops_min(a.n, kBatch), kRows) / 32;
  PCOPS_TRY_ALLOCATE(ctx, batch.removed, (words + 1) * kBatch);
  batch.beaten_by = batch.removed + kBatch;
  do {
    batch.size = static_cast<int>(pcops_min(a.n - batch.first, kBatch));
    const unsigned inner = blocks_for(batch.size, kRows);
    const int64_t outer = pcops_min(pcops_ceil_div(pcops_min(batch.first, a.max_keep), kRows), 128);
    const dim3 grid(blocks_for(batch.size, kTileColumns), inner + static_cast<unsigned>(outer));
    if (batch.size > 0) {
      PCOPS_TRY(launch(ctx, compare<T>, {grid, kTileThreads}, a, batch, static_cast<int>(inner)));
    }
    PCOPS_TRY(launch(ctx, settle, {1, kSettleThreads}, a, batch));
    batch.first += kBatch;
  } while (batch.first < a.n);
  return PCOPS_OK;
}

}  // namespace

extern "C" pcops_status pcops_box_nms_cuda(pcops_context* ctx, const Args* a) {
  return with_real(ctx, a->format.dtype,
                   [&](auto real) { return suppress<decltype(real)>(ctx, *a); });
}

}  // namespace pcops
