// Sparse convolution on Hopper: persistent blocks whose warps form a pipeline.
//
//   one scheduler warp    takes an item (a tile and a block of columns), and queues its offsets
//   the gathering warps   copy each offset's rows and weights, a chunk of channels to a stage
//   two warpgroups        multiply 64 rows each, and store them after the item's last stage
//
// Both queues run on from one item into the next, so the three dependent loads that start an item
// hide behind the previous one's products.
#include "cuda/hopper.cuh"
#include "cuda/knob.cuh"
#include "cuda/sparse_conv.cuh"

namespace pcops {
namespace {

constexpr int kMultiplierWarps = 8, kHalfRows = kTileRows / 2;
constexpr int kPanelPieces = kPanelRowBytes / kPieceBytes, kRowsBytes = kTileRows * kPanelRowBytes;
constexpr int kQueuedOffsets = 4;

template <int kColumns>
struct Sizes {
  static constexpr int kBlocks = kColumns <= 64 ? 2 : 1;  // on one multiprocessor
  // A thirteenth warp would leave too few registers for 128 sums a thread.
  static constexpr int kGatherWarps = kColumns == 256 ? 2 : 4;
  static constexpr int kThreads = 32 * (kMultiplierWarps + kGatherWarps + 1);
  static constexpr int kStageBytes = kRowsBytes + kColumns * kPanelRowBytes;
  static constexpr int kStages = 200 * 1024 / kBlocks / kStageBytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// What travels with an offset's rows, and then with each of its stages.
struct alignas(16) Note {
  enum : unsigned { kUpperHalf = 1, kLowerHalf = 2, kLast = 4, kShort = 8, kStop = 16 };
  unsigned flags;
  int tile, first_column, offset;
};

template <int kSlots>
struct Queue {
  Note notes[kSlots];
  Barrier full[kSlots], empty[kSlots];

  __device__ void init(int writers, int readers) {
    for (int slot = 0; slot < kSlots; slot++) {
      full[slot].init(writers);
      empty[slot].init(readers);
    }
  }
};

// One thread's place in a queue.
template <int kSlots>
struct Cursor {
  Queue<kSlots>& queue;
  int slot = 0;
  unsigned parity = 0;

  __device__ Note& note() const { return queue.notes[slot]; }
  __device__ Barrier& full() const { return queue.full[slot]; }
  __device__ void await_room() const { queue.empty[slot].wait(parity ^ 1); }
  __device__ Note await_note() const {
    full().wait(parity);
    return note();
  }
  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
  // For the whole of a reading warp.
  __device__ void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) queue.empty[slot].arrive();
    advance();
  }
};

struct Offsets {
  Queue<kQueuedOffsets> queue;
  alignas(64) unsigned inputs[kQueuedOffsets][kTileRows];
};

// The tensor cores idle while a tile is stored, so its residual had better be in L2 by then.
template <typename T, int kColumns>
__device__ void prefetch_residual(const Convolution& c, const int32_t* outputs, int first_column) {
  const unsigned first = first_column * sizeof(T),
                 bytes = min(kColumns * unsigned{sizeof(T)}, c.residual.pitch - first);
  const auto rows = *reinterpret_cast<const Pack<unsigned>*>(outputs + threadIdx.x % 32 * 4);
  for (const unsigned row : rows.at) {
    for (unsigned byte = 0; byte < bytes && c.residual.has(row); byte += 128) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(c.residual.at(row) + first + byte));
    }
  }
}

// Lane i looks after rows 4 i to 4 i + 3 of a tile, and so after group i / 8.
template <typename T, int kColumns>
__device__ void schedule(const Convolution& c, Offsets& offsets) {
  const int lane = threadIdx.x % 32;
  Cursor<kQueuedOffsets> cursor{offsets.queue};
  const auto push = [&](Note note, const int32_t* inputs, bool reads) {
    cursor.await_room();
    copy_or_zero(shared_address(offsets.inputs[cursor.slot] + 4 * lane), inputs + 4 * lane, reads);
    cursor.full().arrive_after_copies();
    if (lane == 0) {
      cursor.note() = note;
      cursor.full().arrive();
    }
    cursor.advance();
  };
  const int words = static_cast<int>(sparse_mask_words(c.offsets));
  for (unsigned item = blockIdx.x; item < static_cast<unsigned>(c.tiles) * c.column_blocks;) {
    Note note = {0, static_cast<int>(item / c.column_blocks),
                 static_cast<int>(item % c.column_blocks * kColumns)};
    const PlanTile<const int32_t> tile(c.plan, c.offsets, note.tile);
    for (int word = 0; word < words; word++) {
      const unsigned own = __ldg(tile.masks(word) + lane / 8) & existing_offsets(c.offsets, word);
      unsigned mask = __reduce_or_sync(kFullWarp, own);
      // Every item ends with a last offset, even one that no row reads at.
      if (word == words - 1 && mask == 0) mask = 1;
      while (mask != 0) {
        const int bit = __ffs(mask) - 1;
        mask &= mask - 1;
        const unsigned readers = __ballot_sync(kFullWarp, own >> bit & 1);
        note.offset = 32 * word + bit;
        note.flags = (readers & 0xffff ? Note::kUpperHalf : 0) |
                     (readers >> 16 ? Note::kLowerHalf : 0) |
                     (word == words - 1 && mask == 0 ? Note::kLast : 0);
        push(note, tile.inputs(note.offset), own >> bit & 1);
      }
    }
    if (c.residual.data) prefetch_residual<T, kColumns>(c, tile.outputs(), note.first_column);
    if (lane == 0) item = gridDim.x + atomicAdd(c.next_item, 1);
    item = __shfl_sync(kFullWarp, item, 0);
  }
  push({Note::kStop}, c.plan, false);
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Eight lanes copy one row.
template <int kColumns, int kStages>
__device__ void gather(const Convolution& c, Offsets& offsets, Queue<kStages>& stages,
                       unsigned memory) {
  constexpr int kRows = kTileRows / Sizes<kColumns>::kGatherWarps / 4;
  const int thread = threadIdx.x - 32 * kMultiplierWarps, first_row = thread / 8 * kRows,
            piece = thread % 8;
  Cursor<kQueuedOffsets> from{offsets.queue};
  Cursor<kStages> to{stages};
  for (;;) {
    const Note note = from.await_note();
    if (note.flags & Note::kStop) break;
    const auto inputs =
        *reinterpret_cast<const Pack<unsigned, kRows>*>(offsets.inputs[from.slot] + first_row);
    from.release();
    const bool reads = note.flags & (Note::kUpperHalf << first_row / kHalfRows);
    const uint4* weights = c.weights + (int64_t{note.offset} * c.layout.chunks * c.layout.columns +
                                        note.first_column) *
                                           kPanelPieces;
    for (int chunk = 0; chunk < c.layout.chunks;
         chunk++, weights += c.layout.columns * kPanelPieces) {
      const int left = static_cast<int>(c.feats.pitch) - chunk * kPanelRowBytes;
      const bool is_short = left <= kPanelRowBytes / 2;
      const unsigned stage = memory + to.slot * Sizes<kColumns>::kStageBytes;
      to.await_room();
      if (thread == 0) {
        to.note() = note;
        to.note().flags = (left > kPanelRowBytes ? note.flags & ~Note::kLast : note.flags) |
                          (is_short ? Note::kShort : 0);
        to.full().arrive_with_bulk_copy(stage + kRowsBytes, weights, kColumns * kPanelRowBytes);
      }
      if (reads && (!is_short || piece < kPanelPieces / 2)) {
        Rows feats = c.feats;
        feats.data += chunk * kPanelRowBytes + piece * kPieceBytes;
        if (piece * kPieceBytes >= left) feats.count = 0;
#pragma unroll
        for (int i = 0; i < kRows; i++) {
          copy_or_zero(stage + (first_row + i) * kPanelRowBytes + swizzled(i, piece) * kPieceBytes,
                       feats.at(inputs.at[i]), feats.has(inputs.at[i]));
        }
      }
      to.full().arrive_after_copies();
      to.advance();
    }
  }
  to.await_room();
  if (thread == 0) {
    to.note().flags = Note::kStop;
    to.full().arrive();
  }
  to.full().arrive();
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Each 32 bytes of a row make one product.
template <typename T, int kProducts, int kSums>
__device__ void multiply_stage(float (&sums)[kSums], uint64_t rows, uint64_t weights) {
  begin_products();
#pragma unroll
  for (int i = 0; i < kProducts; i++) warpgroup_mma<T, false>(sums, rows + 2 * i, weights + 2 * i);
  commit_products();
  await_products(sums);
}

// A warpgroup waits for each stage's products: the other one keeps the tensor cores busy meanwhile.
template <typename T, int kColumns, int kStages>
__device__ void multiply(const Convolution& c, Queue<kStages>& stages, unsigned memory) {
  const int half = __shfl_sync(kFullWarp, threadIdx.x / 128, 0);
  Cursor<kStages> cursor{stages};
  for (;;) {
    const Note first = cursor.await_note();
    if (first.flags & Note::kStop) return;
    const int32_t* outputs = PlanTile<const int32_t>(c.plan, c.offsets, first.tile).outputs() +
                             threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const unsigned upper_row = __ldg(outputs), lower_row = __ldg(outputs + 8);
    float sums[kColumns / 2] = {};
    for (unsigned flags = first.flags;; flags = cursor.await_note().flags) {
      if (flags & (Note::kUpperHalf << half)) {
        const unsigned stage = memory + cursor.slot * Sizes<kColumns>::kStageBytes;
        const uint64_t rows = describe_operand(stage + half * kHalfRows * kPanelRowBytes);
        const uint64_t weights = describe_operand(stage + kRowsBytes);
        fence_async_proxy();
        if (flags & Note::kShort) {
          multiply_stage<T, 2>(sums, rows, weights);
        } else {
          multiply_stage<T, 4>(sums, rows, weights);
        }
      }
      cursor.release();
      if (flags & Note::kLast) break;
    }
    store_row<T, kColumns, true>(c, upper_row, first.first_column, sums);
    store_row<T, kColumns, true>(c, lower_row, first.first_column, sums + 2);
  }
}

#endif

template <typename T, int kColumns>
__global__ void __launch_bounds__(Sizes<kColumns>::kThreads, Sizes<kColumns>::kBlocks)
    convolve_tiles(const __grid_constant__ Convolution c) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using S = Sizes<kColumns>;
  extern __shared__ int4 unaligned[];
  __shared__ Offsets offsets;
  __shared__ Queue<S::kStages> stages;
  const unsigned memory =
      (shared_address(unaligned) + kPanelAlignment - 1) / kPanelAlignment * kPanelAlignment;
  if (threadIdx.x == 0) {
    offsets.queue.init(32 + 1, S::kGatherWarps);
    stages.init(32 * S::kGatherWarps + 1, kMultiplierWarps);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (warp < kMultiplierWarps) {
    multiply<T, kColumns>(c, stages, memory);
  } else if (warp < kMultiplierWarps + S::kGatherWarps) {
    gather<kColumns>(c, offsets, stages, memory);
  } else {
    schedule<T, kColumns>(c, offsets);
  }
#endif
}

template <typename T, int kColumns>
ConvolutionKernel describe(const Convolution& c, int multiprocessors) {
  using S = Sizes<kColumns>;
  const auto blocks = static_cast<int>(pcops_ceil_div(c.channels_out, kColumns));
  const auto chunks = static_cast<int>(pcops_max(pcops_ceil_div(c.feats.pitch, kPanelRowBytes), 1));
  const auto grid =
      static_cast<unsigned>(pcops_min(int64_t{c.tiles} * blocks, multiprocessors * S::kBlocks));
  return {convolve_tiles<T, kColumns>,
          {grid, S::kThreads, S::kStages * S::kStageBytes + kPanelAlignment},
          {chunks, blocks * kColumns, kPanelPieces, true, true},
          blocks};
}

// Wide blocks gather each row fewer times; narrow ones pad less, and spread few tiles further.
int best_width(const Convolution& c, int multiprocessors) {
  constexpr int kGatherCost = 48;  // in columns
  int best = 0;
  int64_t least = INT64_MAX;
  for (const int width : {256, 128, 96, 64, 32}) {
    // The costliest tile does about twice the work of the average one.
    const int64_t items =
        pcops_max(c.tiles * pcops_ceil_div(c.channels_out, width), 2 * multiprocessors);
    const int64_t cost = items * (width + kGatherCost);
    if (cost < least) best = width, least = cost;
  }
  return knob("WIDTH", best);
}

template <typename T>
ConvolutionKernel by_width(const Convolution& c, int multiprocessors) {
  switch (best_width(c, multiprocessors)) {
    case 32:
      return describe<T, 32>(c, multiprocessors);
    case 64:
      return describe<T, 64>(c, multiprocessors);
    case 96:
      return describe<T, 96>(c, multiprocessors);
    case 128:
      return describe<T, 128>(c, multiprocessors);
    default:
      return describe<T, 256>(c, multiprocessors);
  }
}

}  // namespace

ConvolutionKernel hopper_convolution(const Convolution& c, pcops_dtype dtype, int multiprocessors) {
  if (dtype == PCOPS_F16) return by_width<__half>(c, multiprocessors);
  if (dtype == PCOPS_BF16) return by_width<__nv_bfloat16>(c, multiprocessors);
  return by_width<float>(c, multiprocessors);
}

}  // namespace pcops
