// Sparse convolution by whole tiles: persistent blocks whose specialised warps form a
// producer-consumer pipeline.
//
//   one scheduler warp    takes an item (a tile and a block of columns), and queues its offsets
//   the gathering warps   copy each offset's rows and weights, a chunk of channels to a stage
//   eight warps           multiply the stages, and store the tile after the item's last one
//
// Both queues run on from one item into the next, so the three dependent loads that start an item
// hide behind the previous one's products.
#include "cuda/sparse_conv/forward_sums.cuh"
#include "cuda/sparse_conv/ptx/pipeline.cuh"

namespace pcops {
namespace {

// What travels with an offset's rows, and then with each of its stages.
struct alignas(16) Note {
  // The lowest bits tell which of the tile's groups read at this offset.
  enum : unsigned { kLast = 1 << kTileGroups, kShort = 2 * kLast, kStop = 4 * kLast };
  unsigned flags;
  int tile, first_column, offset;
};

template <typename Sums>
struct Sizes {
  static constexpr int kThreads = 32 * (kMultiplierWarps + Sums::kGatherWarps + 1);
  static constexpr int kStageBytes = kRowsBytes + Sums::kColumns * Sums::kWeightBytes;
  static constexpr int kStages = Sums::kStagesBytes / kStageBytes;
};

template <typename Sums>
using Stages = Queue<Sizes<Sums>::kStages>;

// The flags of the groups that are multiplied together with `row` of a tile.
template <typename Sums>
__device__ unsigned groups_around(int row) {
  constexpr int kGroups = Sums::kRows / kGroupRows;
  return ((1U << kGroups) - 1) << row / Sums::kRows * kGroups;
}

template <typename Sums>
struct Offsets {
  static constexpr int kSlots = Sums::kHopper ? 8 : 4;
  Queue<kSlots> queue;
  unsigned inputs[kSlots][kTileRows];
};

// The tensor cores idle while a tile is stored, so its residual had better be in L2 by then.
template <typename T, int kColumns>
__device__ void prefetch_residual(const Convolution& c, const Pack<unsigned>& rows,
                                  int first_column) {
  const unsigned first = first_column * sizeof(T),
                 bytes = min(kColumns * unsigned{sizeof(T)}, c.residual.pitch - first);
  for (const unsigned row : rows.at) {
    for (unsigned byte = 0; byte < bytes && c.residual.has(row); byte += 64) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(c.residual.at(row) + first + byte));
    }
  }
}

// Lane i looks after rows 4 i to 4 i + 3 of a tile, and so after group i / 8.
template <typename Sums>
__device__ void schedule(const Convolution& c, Offsets<Sums>& offsets) {
  using T = typename Sums::T;
  constexpr int kColumns = Sums::kColumns;
  const int lane = lane_index();
  Cursor cursor(offsets.queue);
  const auto push = [&](Note note, const int32_t* inputs, bool reads) {
    cursor.await_room();
    copy_or_zero(shared_address(offsets.inputs[cursor.slot] + 4 * lane), inputs + 4 * lane, reads);
    cursor.full().arrive_after_copies();
    if (lane == 0) {
      cursor.write(note);
      cursor.full().arrive();
    }
    cursor.advance();
  };
  const int words = static_cast<int>(sparse_mask_words(c.offsets));
  for (unsigned item = blockIdx.x; item < static_cast<unsigned>(c.tiles) * c.column_blocks;) {
    Note note = {0, static_cast<int>(item / c.column_blocks),
                 static_cast<int>(item % c.column_blocks * kColumns)};
    const PlanTile<const int32_t> tile(c.plan, c.offsets, note.tile);
    const auto outputs = reinterpret_cast<const Pack<unsigned>*>(tile.outputs())[lane];
    for (int word = 0; word < words; word++) {
      const unsigned own = __ldg(tile.masks(word) + lane / 8) & existing_offsets(c.offsets, word);
      unsigned mask = reduce_or(own);
      // Every item ends with a last offset, even one that no row reads at.
      if (word == words - 1 && mask == 0) mask = 1;
      while (mask != 0) {
        const int bit = __ffs(mask) - 1;
        mask &= mask - 1;
        note.offset = 32 * word + bit;
        note.flags = reduce_or((own >> bit & 1) << lane / 8) |
                     (word == words - 1 && mask == 0 ? Note::kLast : 0);
        push(note, tile.inputs(note.offset), own >> bit & 1);
      }
    }
    if (c.residual.data) prefetch_residual<T, kColumns>(c, outputs, note.first_column);
    if (lane == 0) item = gridDim.x + atomicAdd(c.next_item, 1);
    item = __shfl_sync(kFullWarp, item, 0);
  }
  push({Note::kStop}, c.plan, false);
  await_all_copies();
}

// Eight lanes copy a run of eight rows, one row at a time.
template <typename Sums>
__device__ void gather_rows(const Rows& feats, unsigned flags, unsigned inputs, unsigned stage,
                            int thread) {
  const int piece = thread % kPanelPieces;
  if (flags & Note::kShort && piece >= kPanelPieces / 2) return;
#pragma unroll
  for (int base = 0; base < kTileRows; base += 32 * Sums::kGatherWarps) {
    const int first = base + thread - piece;
    if (!(flags & groups_around<Sums>(first))) continue;
    const unsigned own_inputs = inputs + first * sizeof(unsigned);
    const Pack<unsigned> rows[2] = {load_shared<Pack<unsigned>>(own_inputs),
                                    load_shared<Pack<unsigned>>(own_inputs + kPieceBytes)};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const unsigned row = rows[i / 4].at[i % 4];
      copy_or_zero(stage + (first + i) * kPanelRowBytes + swizzled(i, piece) * kPieceBytes,
                   feats.at(row), feats.has(row));
    }
  }
}

template <typename Sums>
__device__ void gather(const Convolution& c, Offsets<Sums>& offsets, Stages<Sums>& stages,
                       unsigned memory) {
  constexpr int kThreads = 32 * Sums::kGatherWarps,
                kColumnPieces = Sums::kWeightBytes / kPieceBytes,
                kWeightPieces = Sums::kColumns * kColumnPieces;
  const int thread = threadIdx.x % kThreads;
  const unsigned inputs = in_register(shared_address(offsets.inputs));
  Cursor from(offsets.queue);
  Cursor to(stages);
  for (;; from.release()) {
    const Note offset = from.template await<Note>();
    if (offset.flags & Note::kStop) break;
    for (int chunk = 0; chunk < c.layout.chunks; chunk++, to.advance()) {
      const int left = static_cast<int>(c.feats.pitch) - chunk * kPanelRowBytes;
      Note note = offset;
      if (left > kPanelRowBytes) note.flags &= ~Note::kLast;
      if (left <= kPanelRowBytes / 2) note.flags |= Note::kShort;
      const unsigned stage = memory + to.slot * Sizes<Sums>::kStageBytes;
      const int64_t earlier = int64_t{note.offset} * c.layout.chunks + chunk;
      const uint4* weights =
          c.weights + (earlier * c.layout.columns + note.first_column) * kColumnPieces;
      const Rows feats =
          from_byte(c.feats, chunk * kPanelRowBytes + thread % kPanelPieces * kPieceBytes);
      to.await_room();
      if (thread == 0) {
        to.write(note);
        if constexpr (Sums::kHopper) {
          to.full().arrive_with_bulk_copy(stage + kRowsBytes, weights, kWeightPieces * kPieceBytes);
        } else {
          to.full().arrive();
        }
      }
      gather_rows<Sums>(feats, note.flags, inputs + from.slot * sizeof *offsets.inputs, stage,
                        thread);
      if constexpr (!Sums::kHopper) {
#pragma unroll
        for (int i = 0; i < kWeightPieces; i += kThreads) {
          copy_or_zero(stage + kRowsBytes + (i + thread) * kPieceBytes, weights + i + thread, true);
        }
      }
      to.full().arrive_after_copies();
    }
  }
  to.await_room();
  if (thread == 0) {
    to.write(Note{Note::kStop});
    to.full().arrive();
  }
  to.full().arrive();
  await_all_copies();
}

template <typename Sums>
__device__ void multiply(const Convolution& c, Stages<Sums>& stages, unsigned memory, int warp) {
  constexpr int kAcross = Sums::kColumns / Sums::kOwnColumns, kRows = Sums::kOwnRows / 8;
  const int first_row = warp / kAcross * Sums::kOwnRows;
  Cursor cursor(stages);
  for (;;) {
    const Note first = cursor.template await<Note>();
    if (first.flags & Note::kStop) return;
    const int32_t* outputs = PlanTile<const int32_t>(c.plan, c.offsets, first.tile).outputs();
    unsigned rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) rows[i] = __ldg(outputs + first_row + 8 * i + lane_index() / 4);
    Sums own;
    for (unsigned flags = first.flags;; flags = cursor.template await<Note>().flags) {
      flags = __shfl_sync(kFullWarp, flags, 0);  // shows the compiler that the lanes agree
      if (flags & groups_around<Sums>(first_row)) {
        const unsigned stage = memory + cursor.slot * Sizes<Sums>::kStageBytes;
        if (flags & Note::kShort) {
          own.template add<2>(stage, warp);
        } else {
          own.template add<4>(stage, warp);
        }
      }
      cursor.release();
      if (flags & Note::kLast) break;
    }
    store_rows<typename Sums::T, Sums::kOwnColumns, true>(
        c, rows, first.first_column + warp % kAcross * Sums::kOwnColumns, own.sums);
  }
}

template <typename Sums>
__global__ void __launch_bounds__(Sizes<Sums>::kThreads, Sums::kBlocks)
    convolve_tiles(const __grid_constant__ Convolution c) {
  if constexpr (Sums::kHopper ? kCompilingForWgmma : kCompilingForAmpere) {
    constexpr int kGatherWarps = Sums::kGatherWarps;
    __shared__ Offsets<Sums> offsets;
    __shared__ Stages<Sums> stages;
    const unsigned memory = aligned_shared_memory<Sums::kAlignment>();
    if (threadIdx.x == 0) {
      offsets.queue.init(32 + 1, 32 * kGatherWarps);
      stages.init(32 * kGatherWarps + 1, 32 * kMultiplierWarps);
      if constexpr (Sums::kHopper) fence_async_proxy();
    }
    __syncthreads();
    const int warp = uniform(warp_index());
    if (warp < kMultiplierWarps) {
      multiply<Sums>(c, stages, memory, warp);
    } else if (warp < kMultiplierWarps + kGatherWarps) {
      gather<Sums>(c, offsets, stages, memory);
    } else {
      schedule<Sums>(c, offsets);
    }
  }
}

template <typename Sums>
ConvolutionKernel describe(const Convolution& c, const DeviceInfo& device) {
  using S = Sizes<Sums>;
  const auto blocks = static_cast<int>(pcops_ceil_div(c.channels_out, Sums::kColumns));
  const auto chunks = static_cast<int>(pcops_max(pcops_ceil_div(c.feats.pitch, kPanelRowBytes), 1));
  const int64_t resident =
      pcops_min(Sums::kBlocks, device.shared_bytes / (S::kStages * S::kStageBytes));
  const auto grid = static_cast<unsigned>(
      pcops_min(int64_t{c.tiles} * blocks, device.multiprocessors * resident));
  return {convolve_tiles<Sums>,
          {grid, S::kThreads, S::kStages * S::kStageBytes + Sums::kAlignment},
          {chunks, blocks * Sums::kColumns, Sums::kWeightBytes / kPieceBytes, true, true},
          blocks};
}

// Wide blocks gather each row fewer times; narrow ones pad less, and spread few tiles further.
template <template <typename, int> typename Sums, typename T, int... kWidths>
ConvolutionKernel by_width(const Convolution& c, const DeviceInfo& device) {
  constexpr int kGatherCost = 48;  // in columns
  ConvolutionKernel best = {};
  int64_t least = INT64_MAX;
  const auto consider = [&](int width, const ConvolutionKernel& kernel) {
    // With few items, the time is that of the costliest.
    const int64_t items =
        pcops_max(int64_t{c.tiles} * kernel.column_blocks, device.multiprocessors * 5 / 4);
    const int64_t cost = items * (width + kGatherCost);
    if (cost < least) best = kernel, least = cost;
  };
  (consider(kWidths, describe<Sums<T, kWidths>>(c, device)), ...);
  return best;
}

template <typename T>
ConvolutionKernel by_device(const Convolution& c, const DeviceInfo& device) {
  return device.wgmma ? by_width<WarpgroupSums, T, 256, 192, 128, 96, 64, 32>(c, device)
                      : by_width<WarpSums, T, 128, 64>(c, device);
}

}  // namespace

ConvolutionKernel split_convolution(const Convolution& c, const DeviceInfo& device) {
  return by_width<SplitSums, float, 128, 96, 64, 32>(c, device);
}

ConvolutionKernel tile_convolution(const Convolution& c, pcops_dtype dtype, bool tensor_cores,
                                   const DeviceInfo& device) {
  if (!tensor_cores) return describe<ExactSums>(c, device);
  if (dtype == PCOPS_F16) return by_device<__half>(c, device);
  if (dtype == PCOPS_BF16) return by_device<__nv_bfloat16>(c, device);
  return by_device<float>(c, device);
}

}  // namespace pcops
