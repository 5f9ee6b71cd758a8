// Sparse convolution of wide layers: persistent blocks whose warps form a pipeline.
//
//   one scheduler warp    takes an item (a tile and a block of columns), and queues its offsets
//   the gathering warps   copy each offset's rows and weights, a chunk of channels to a stage
//   eight warps           multiply the stages, and store the tile after the item's last one
//
// Both queues run on from one item into the next, so the three dependent loads that start an item
// hide behind the previous one's products.
#include "cuda/hopper.cuh"
#include "cuda/knob.cuh"
#include "cuda/queue.cuh"
#include "cuda/sparse_conv.cuh"

namespace pcops {
namespace {

constexpr int kMultiplierWarps = 8;
constexpr int kPanelPieces = kPanelRowBytes / kPieceBytes, kRowsBytes = kTileRows * kPanelRowBytes;
constexpr int kQueuedOffsets = 4;

// What travels with an offset's rows, and then with each of its stages.
struct alignas(16) Note {
  // The lowest bits tell which of the tile's groups read at this offset.
  enum : unsigned { kLast = 1 << kTileGroups, kShort = 2 * kLast, kStop = 4 * kLast };
  unsigned flags;
  int tile, first_column, offset;
};

// On Hopper, each of two warpgroups sums half of the rows. It waits for each stage's products,
// while the other one keeps the tensor cores busy.
template <typename Element, int kWidth>
struct WarpgroupSums {
  using T = Element;
  static constexpr bool kHopper = true;
  static constexpr int kColumns = kWidth, kRows = 64, kOwnColumns = kWidth, kOwnRows = 16;
  static constexpr int kBlocks = kColumns <= 64 ? 2 : 1;  // on one multiprocessor
  static constexpr int kStagesBytes = 200 * 1024 / kBlocks, kAlignment = kPanelAlignment;
  float sums[1][kColumns / 2] = {};

  // Each 32 bytes of a row make one product.
  template <int kProducts>
  __device__ void add(unsigned stage, int warp) {
    const uint64_t rows = describe_operand(stage + warp / 4 * kRows * kPanelRowBytes);
    const uint64_t weights = describe_operand(stage + kRowsBytes);
    begin_products();
#pragma unroll
    for (int i = 0; i < kProducts; i++)
      warpgroup_mma<T, false>(sums[0], rows + 2 * i, weights + 2 * i);
    commit_products();
    await_products(sums[0]);
  }
};

// Elsewhere, each warp sums half of the columns of one group.
template <typename Element, int kWidth>
struct WarpSums {
  using T = Element;
  static constexpr bool kHopper = false;
  static constexpr int kColumns = kWidth, kRows = kGroupRows, kOwnColumns = kWidth / 2,
                       kOwnRows = kRows;
  static constexpr int kBlocks = 1;
  static constexpr int kStagesBytes = 96 * 1024, kAlignment = kPanelRowBytes;
  float sums[2][kOwnColumns / 2] = {};

  template <int kProducts>
  __device__ void add(unsigned stage, int warp) {
    const int lane = threadIdx.x % 32;
    const unsigned rows = stage + (warp / 2 * kRows + lane % 16) * kPanelRowBytes;
    const unsigned weights =
        stage + kRowsBytes + (warp % 2 * kOwnColumns + lane / 16 * 8 + lane % 8) * kPanelRowBytes;
#pragma unroll
    for (int i = 0; i < kProducts; i++) {
      const unsigned row = rows + swizzled(lane, 2 * i + lane / 16) * kPieceBytes;
      const unsigned column = weights + swizzled(lane, 2 * i + lane / 8 % 2) * kPieceBytes;
      const uint4 a[2] = {load_matrices(row), load_matrices(row + 16 * kPanelRowBytes)};
#pragma unroll
      for (int j = 0; j < kOwnColumns / 8; j += 2) {
        const uint4 b = load_matrices(column + 8 * j * kPanelRowBytes);
#pragma unroll
        for (int m = 0; m < 2; m++) {
          warp_mma<T>(sums[m] + 4 * j, a[m], b.x, b.y);
          warp_mma<T>(sums[m] + 4 * j + 4, a[m], b.z, b.w);
        }
      }
    }
  }
};

template <typename Sums>
struct Sizes {
  // A thirteenth warp would leave too few registers for 128 sums a thread.
  static constexpr int kGatherWarps = Sums::kColumns == 256 ? 2 : 4;
  static constexpr int kThreads = 32 * (kMultiplierWarps + kGatherWarps + 1);
  static constexpr int kStageBytes = kRowsBytes + Sums::kColumns * kPanelRowBytes;
  static constexpr int kStages = Sums::kStagesBytes / kStageBytes;
};

template <typename Sums>
using Stages = Queue<Note, Sizes<Sums>::kStages>;

// The flags of the groups that are multiplied together with `row` of a tile.
template <typename Sums>
__device__ unsigned groups_around(int row) {
  constexpr int kGroups = Sums::kRows / kGroupRows;
  return ((1U << kGroups) - 1) << row / Sums::kRows * kGroups;
}

struct Offsets {
  Queue<Note, kQueuedOffsets> queue;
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
  Cursor cursor(offsets.queue);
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
        note.offset = 32 * word + bit;
        note.flags = __reduce_or_sync(kFullWarp, (own >> bit & 1) << lane / 8) |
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
template <typename Sums>
__device__ void gather(const Convolution& c, Offsets& offsets, Stages<Sums>& stages,
                       unsigned memory) {
  constexpr int kColumns = Sums::kColumns, kThreads = 32 * Sizes<Sums>::kGatherWarps;
  constexpr int kRows = kTileRows * kPanelPieces / kThreads;
  const int thread = threadIdx.x - 32 * kMultiplierWarps, first_row = thread / 8 * kRows,
            piece = thread % 8;
  Cursor from(offsets.queue);
  Cursor to(stages);
  for (;;) {
    const Note note = from.await_note();
    if (note.flags & Note::kStop) break;
    const auto inputs =
        *reinterpret_cast<const Pack<unsigned, kRows>*>(offsets.inputs[from.slot] + first_row);
    from.release();
    const bool reads = note.flags & groups_around<Sums>(first_row);
    const uint4* weights = c.weights + (int64_t{note.offset} * c.layout.chunks * c.layout.columns +
                                        note.first_column) *
                                           kPanelPieces;
    for (int chunk = 0; chunk < c.layout.chunks;
         chunk++, weights += c.layout.columns * kPanelPieces) {
      const int left = static_cast<int>(c.feats.pitch) - chunk * kPanelRowBytes;
      const bool is_short = left <= kPanelRowBytes / 2;
      const unsigned stage = memory + to.slot * Sizes<Sums>::kStageBytes;
      to.await_room();
      if (thread == 0) {
        to.note() = note;
        to.note().flags = (left > kPanelRowBytes ? note.flags & ~Note::kLast : note.flags) |
                          (is_short ? Note::kShort : 0);
        if constexpr (Sums::kHopper) {
          to.full().arrive_with_bulk_copy(stage + kRowsBytes, weights, kColumns * kPanelRowBytes);
        } else {
          to.full().arrive();
        }
      }
      if (reads && (!is_short || piece < kPanelPieces / 2)) {
        Rows feats = c.feats;
        feats.data += chunk * kPanelRowBytes + piece * kPieceBytes;
        if (piece * kPieceBytes >= left) feats.count = 0;
        if (kColumns == 64 && c.item_flags & 2) {
#pragma unroll
          for (int i = 0; i < kRows; i++) {
            asm volatile(
                "cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(
                    stage + (first_row + i) * kPanelRowBytes + swizzled(i, piece) * kPieceBytes),
                "l"(feats.at(inputs.at[i])), "r"(feats.has(inputs.at[i]) ? 16 : 0)
                : "memory");
          }
        } else
#pragma unroll
          for (int i = 0; i < kRows; i++) {
            copy_or_zero(
                stage + (first_row + i) * kPanelRowBytes + swizzled(i, piece) * kPieceBytes,
                feats.at(inputs.at[i]), feats.has(inputs.at[i]));
          }
      }
      if constexpr (!Sums::kHopper) {
#pragma unroll
        for (int i = 0; i < kColumns * kPanelPieces; i += kThreads) {
          copy_or_zero(stage + kRowsBytes + (i + thread) * kPieceBytes, weights + i + thread, true);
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

template <typename Sums>
__device__ void multiply(const Convolution& c, Stages<Sums>& stages, unsigned memory, int warp) {
  constexpr int kAcross = Sums::kColumns / Sums::kOwnColumns, kRows = Sums::kOwnRows / 8;
  const int first_row = warp / kAcross * Sums::kOwnRows;
  Cursor cursor(stages);
  for (;;) {
    const Note first = cursor.await_note();
    if (first.flags & Note::kStop) return;
    const int32_t* outputs = PlanTile<const int32_t>(c.plan, c.offsets, first.tile).outputs();
    unsigned rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++)
      rows[i] = __ldg(outputs + first_row + 8 * i + threadIdx.x % 32 / 4);
    Sums own;
    for (unsigned flags = first.flags;; flags = cursor.await_note().flags) {
      if (flags & groups_around<Sums>(first_row)) {
        const unsigned stage = memory + cursor.slot * Sizes<Sums>::kStageBytes;
        if constexpr (Sums::kHopper)
          if (!(c.item_flags & 1)) fence_async_proxy();
        if (flags & Note::kShort) {
          own.template add<2>(stage, warp);
        } else {
          own.template add<4>(stage, warp);
        }
      }
      cursor.release();
      if (flags & Note::kLast) break;
    }
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      store_row<typename Sums::T, Sums::kOwnColumns, true>(
          c, rows[i], first.first_column + warp % kAcross * Sums::kOwnColumns,
          own.sums[i / 2] + i % 2 * 2);
    }
  }
}

template <typename Sums>
__global__ void __launch_bounds__(Sizes<Sums>::kThreads, Sums::kBlocks)
    convolve_tiles(const __grid_constant__ Convolution c) {
  if constexpr (kCompilingForWgmma || !Sums::kHopper) {
    constexpr int kGatherWarps = Sizes<Sums>::kGatherWarps;
    __shared__ Offsets offsets;
    __shared__ Stages<Sums> stages;
    const unsigned memory = aligned_shared_memory<Sums::kAlignment>();
    if (threadIdx.x == 0) {
      offsets.queue.init(32 + 1, kGatherWarps);
      stages.init(32 * kGatherWarps + 1, kMultiplierWarps);
      if constexpr (Sums::kHopper) fence_async_proxy();
    }
    __syncthreads();
    const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
    if (warp < kMultiplierWarps) {
      multiply<Sums>(c, stages, memory, warp);
    } else if (warp < kMultiplierWarps + kGatherWarps) {
      gather<Sums>(c, offsets, stages, memory);
    } else {
      schedule<typename Sums::T, Sums::kColumns>(c, offsets);
    }
  }
}

template <typename Sums>
ConvolutionKernel describe(const Convolution& c, const DeviceInfo& device) {
  using S = Sizes<Sums>;
  const auto blocks = static_cast<int>(pcops_ceil_div(c.channels_out, Sums::kColumns));
  const auto chunks = static_cast<int>(pcops_max(pcops_ceil_div(c.feats.pitch, kPanelRowBytes), 1));
  const auto grid = static_cast<unsigned>(
      pcops_min(int64_t{c.tiles} * blocks, device.multiprocessors * Sums::kBlocks));
  return {convolve_tiles<Sums>,
          {grid, S::kThreads, S::kStages * S::kStageBytes + Sums::kAlignment},
          {chunks, blocks * Sums::kColumns, kPanelPieces, true, true},
          blocks};
}

// Wide blocks gather each row fewer times; narrow ones pad less, and spread few tiles further.
template <template <typename, int> typename Sums, typename T, int... kWidths>
ConvolutionKernel by_width(const Convolution& c, const DeviceInfo& device) {
  constexpr int kGatherCost = 48;  // in columns
  ConvolutionKernel best = {};
  int64_t least = INT64_MAX;
  const auto consider = [&](int width, const ConvolutionKernel& kernel) {
    // The costliest tile does about twice the work of the average one.
    const int64_t items =
        pcops_max(int64_t{c.tiles} * kernel.column_blocks, 2 * device.multiprocessors);
    const int64_t cost = knob("WIDTH", 0) == width ? 0 : items * (width + kGatherCost);
    if (cost < least) best = kernel, least = cost;
  };
  (consider(kWidths, describe<Sums<T, kWidths>>(c, device)), ...);
  return best;
}

template <typename T>
ConvolutionKernel by_device(const Convolution& c, const DeviceInfo& device) {
  return device.wgmma ? by_width<WarpgroupSums, T, 256, 128, 96, 64, 32>(c, device)
                      : by_width<WarpSums, T, 128, 64>(c, device);
}

}  // namespace

ConvolutionKernel tile_convolution(const Convolution& c, pcops_dtype dtype,
                                   const DeviceInfo& device) {
  if (dtype == PCOPS_F16) return by_device<__half>(c, device);
  if (dtype == PCOPS_BF16) return by_device<__nv_bfloat16>(c, device);
  return by_device<float>(c, device);
}

}  // namespace pcops
