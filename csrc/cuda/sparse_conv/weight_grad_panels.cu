// The weight gradient of wide half-precision layers. A block gathers both rows of each pair into
// panels, which the tensor cores read as they lie, transposed on the way.
#include "cuda/sparse_conv/ptx/wgmma.cuh"
#include "cuda/sparse_conv/weight_grad.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256, kPairs = 64, kPanelChannels = 64, kInPanels = 2;
constexpr int kPanelBytes = kPairs * kPanelRowBytes;

// On Hopper, each warpgroup sums one panel of input channels.
template <typename T, int kWidth>
struct WarpgroupSums {
  static constexpr bool kHopper = true;
  enum : int { kColumns = kWidth, kOwnColumns = kWidth, kOwnRows = 16 };
  static constexpr int kBlocks = kColumns == 256 ? 1 : 2;  // on one multiprocessor
  static constexpr int kAlignment = kPanelAlignment;
  float sums[1][kColumns / 2] = {};

  template <typename Meanwhile>
  __device__ void add(unsigned stage, Meanwhile meanwhile) {
    const unsigned feats = describe_operand(stage + threadIdx.x / 128 * kPanelBytes, kPanelBytes);
    const unsigned grad_out = describe_operand(stage + kInPanels * kPanelBytes, kPanelBytes);
    begin_products();
#pragma unroll
    for (int line = 0; line < kPairs; line += 16) {
      warpgroup_mma<T, true>(sums[0], feats + line * kPanelRowBytes / 16,
                             grad_out + line * kPanelRowBytes / 16);
    }
    commit_products();
    meanwhile();
    await_products(sums[0]);
  }
};

// Elsewhere, each warp sums half a panel of input channels by one of output channels.
template <typename T>
struct WarpSums {
  static constexpr bool kHopper = false;
  enum : int { kColumns = 2 * kPanelChannels, kOwnColumns = kPanelChannels, kOwnRows = 32 };
  static constexpr int kBlocks = 2, kAlignment = kPanelRowBytes;
  float sums[2][kOwnColumns / 2] = {};

  template <typename Meanwhile>
  __device__ void add(unsigned stage, Meanwhile meanwhile) {
    meanwhile();
    const int row = threadIdx.x % 8, matrix = lane_index() / 8, warp = warp_index();
    const unsigned feats = stage + warp / 4 * kPanelBytes + (matrix / 2 * 8 + row) * kPanelRowBytes;
    const unsigned grad_out =
        stage + (kInPanels + warp % 2) * kPanelBytes + (matrix % 2 * 8 + row) * kPanelRowBytes;
#pragma unroll
    for (int line = 0; line < kPairs; line += 16) {
      const auto load = [&](unsigned panel, int piece) {
        return load_transposed(panel + line * kPanelRowBytes + swizzled(row, piece) * kPieceBytes);
      };
      const int piece = warp / 2 % 2 * 4 + matrix % 2;
      const uint4 a[2] = {load(feats, piece), load(feats, piece + 2)};
#pragma unroll
      for (int j = 0; j < kOwnColumns / 8; j += 2) {
        const uint4 b = load(grad_out, j + matrix / 2);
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
  static constexpr int kOutPanels = Sums::kColumns / kPanelChannels;
  static constexpr int kStageBytes = (kInPanels + kOutPanels) * kPanelBytes;
  static constexpr int kStages = 192 * 1024 / Sums::kBlocks / kStageBytes;
};

// Copies this thread's piece of `row` into each of `kPanels` panels.
template <int kPanels>
__device__ void fetch_row(unsigned to, const Rows& rows, unsigned first_byte, unsigned row) {
#pragma unroll
  for (int panel = 0; panel < kPanels; panel++) {
    const unsigned byte = first_byte + panel * kPanelRowBytes;
    copy_or_zero(to + panel * kPanelBytes, rows.at(row) + byte, rows.has(row) && byte < rows.pitch);
  }
}

template <typename Sums>
__device__ void store_tile(const WeightGradient& g, const Assignment& work, const Sums& own) {
  constexpr int kAcross = Sums::kColumns / Sums::kOwnColumns;
  const int lane = lane_index(), warp = warp_index();
  const int in =
      work.tile_in * kInPanels * kPanelChannels + warp / kAcross * Sums::kOwnRows + lane / 4;
  float* row = static_cast<float*>(g.partials) +
               (int64_t{work.slot} * g.padded_in + in) * g.padded_out +
               work.tile_out * Sums::kColumns + warp % kAcross * Sums::kOwnColumns + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < Sums::kOwnRows / 8; i++, row += 8 * g.padded_out) {
#pragma unroll
    for (int j = 0; j < Sums::kOwnColumns / 8; j++) {
      const float* two = own.sums[i / 2] + 4 * j + i % 2 * 2;
      *reinterpret_cast<float2*>(row + 8 * j) = {two[0], two[1]};
    }
  }
}

template <typename Sums>
__device__ void sum_share(const WeightGradient& g, const Assignment& work) {
  using S = Sizes<Sums>;
  constexpr int kAhead = S::kStages - 1, kPairSlots = 4;
  static_assert(kAhead < kPairSlots);
  __shared__ int2 pairs[kPairSlots][kPairs];
  const unsigned memory = aligned_shared_memory<Sums::kAlignment>();
  const int64_t first_pair = work.part * kPairs, stride = work.parts * kPairs;
  const int steps =
      __shfl_sync(kFullWarp, static_cast<int>((work.count - first_pair + stride - 1) / stride), 0);
  const int piece = threadIdx.x % 8;
  const unsigned in_byte = work.tile_in * kInPanels * kPanelRowBytes + piece * kPieceBytes;
  const unsigned out_byte = work.tile_out * S::kOutPanels * kPanelRowBytes + piece * kPieceBytes;

  // A step's pairs arrive kAhead steps before its rows do, by the same kind of copy.
  const auto fetch_pairs = [&](unsigned step) {
    if (threadIdx.x < kPairs)
      work.fetch(&pairs[step % kPairSlots][threadIdx.x], first_pair + step * stride + threadIdx.x);
  };
  const auto fetch = [&](unsigned step) {
#pragma unroll
    for (int first = 0; first < kPairs; first += kThreads / 8) {
      const int line = first + threadIdx.x / 8;
      const int2 pair = pairs[step % kPairSlots][line];
      const unsigned to = memory + step % S::kStages * S::kStageBytes + line * kPanelRowBytes +
                          swizzled(line, piece) * kPieceBytes;
      fetch_row<kInPanels>(to, g.feats, in_byte, work.input(pair));
      fetch_row<S::kOutPanels>(to + kInPanels * kPanelBytes, g.grad_out, out_byte,
                               work.output(pair));
    }
    fetch_pairs(step + kAhead);
    commit_copies();
  };
  for (int step = 0; step < kAhead; step++) fetch_pairs(step);
  commit_copies();
  await_copies<0>();
  for (int step = 0; step < kAhead; step++) {
    __syncthreads();
    fetch(step);
  }

  Sums own;
  for (int step = 0; step < steps; step++) {
    await_copies<kAhead - 1>();
    if constexpr (Sums::kHopper) fence_async_proxy();
    __syncthreads();
    own.add(memory + static_cast<unsigned>(step) % S::kStages * S::kStageBytes,
            [&] { fetch(step + kAhead); });
  }
  await_copies<0>();
  store_tile(g, work, own);
}

template <typename Sums>
__global__ void __launch_bounds__(kThreads, Sums::kBlocks)
    sum_pair_panels(const __grid_constant__ WeightGradient g) {
  if constexpr (Sums::kHopper ? kCompilingForWgmma : kCompilingForAmpere) {
    const Assignment work = find_assignment(g);
    if (work.parts != 0) sum_share<Sums>(g, work);
  }
}

template <typename Sums>
WeightGradientKernel describe() {
  using S = Sizes<Sums>;
  return {sum_pair_panels<Sums>,
          kThreads,
          S::kStages * S::kStageBytes + Sums::kAlignment,
          Sums::kBlocks,
          kInPanels * kPanelChannels,
          Sums::kColumns};
}

template <typename T>
WeightGradientKernel by_width(int64_t channels_out, const DeviceInfo& device) {
  if (!device.wgmma) return describe<WarpSums<T>>();
  return pcops_round_up(channels_out, 128) % 256 == 0 ? describe<WarpgroupSums<T, 256>>()
                                                      : describe<WarpgroupSums<T, 128>>();
}

}  // namespace

WeightGradientKernel panel_weight_gradient(const pcops_sparse_weight_grad_args& a,
                                           const DeviceInfo& device) {
  return a.dtype == PCOPS_F16 ? by_width<__half>(a.channels_out, device)
                              : by_width<__nv_bfloat16>(a.channels_out, device);
}

}  // namespace pcops
