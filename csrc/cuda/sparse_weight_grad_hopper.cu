// The weight gradient of wide half-precision layers on Hopper. Gathered rows are both operands of
// wgmma as they lie, transposed by the instruction; each warpgroup takes 64 input channels.
#include "cuda/hopper.cuh"
#include "cuda/knob.cuh"
#include "cuda/sparse_weight_grad.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256, kPairs = 64, kPanelChannels = 64, kInPanels = 2;
constexpr int kPanelBytes = kPairs * kPanelRowBytes;

template <int kColumns>
struct Sizes {
  static constexpr int kBlocks = kColumns == 256 ? 1 : 2;  // on one multiprocessor
  static constexpr int kOutPanels = kColumns / kPanelChannels;
  static constexpr int kStageBytes = (kInPanels + kOutPanels) * kPanelBytes;
  static constexpr int kStages = 192 * 1024 / kBlocks / kStageBytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Copies this thread's piece of `row` into each of `kPanels` panels.
template <int kPanels>
__device__ void fetch_row(unsigned to, const Rows& rows, unsigned first_byte, unsigned row) {
#pragma unroll
  for (int panel = 0; panel < kPanels; panel++) {
    const unsigned byte = first_byte + panel * kPanelRowBytes;
    copy_or_zero(to + panel * kPanelBytes, rows.at(row) + byte, rows.has(row) && byte < rows.pitch);
  }
}

#endif

template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads, Sizes<kColumns>::kBlocks)
    sum_pair_panels(const __grid_constant__ WeightGradient g) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using S = Sizes<kColumns>;
  constexpr int kAhead = S::kStages - 1, kPairSlots = 8;
  static_assert(kAhead < kPairSlots);
  extern __shared__ int4 unaligned[];
  __shared__ int2 pairs[kPairSlots][kPairs];
  const unsigned memory =
      (shared_address(unaligned) + kPanelAlignment - 1) / kPanelAlignment * kPanelAlignment;
  const Share share = find_share(g);
  if (share.parts == 0) return;
  const int64_t first_pair = share.part * kPairs, stride = share.parts * kPairs;
  const int steps =
      __shfl_sync(kFullWarp, static_cast<int>((share.count - first_pair + stride - 1) / stride), 0);
  const int piece = threadIdx.x % 8;
  const unsigned in_byte = share.tile_in * kInPanels * kPanelRowBytes + piece * kPieceBytes;
  const unsigned out_byte = share.tile_out * S::kOutPanels * kPanelRowBytes + piece * kPieceBytes;

  // A step's pairs arrive kAhead steps before its rows do, by the same kind of copy.
  const auto fetch_pairs = [&](unsigned step) {
    if (threadIdx.x < kPairs)
      share.fetch(&pairs[step % kPairSlots][threadIdx.x], first_pair + step * stride + threadIdx.x);
  };
  const auto fetch = [&](unsigned step) {
#pragma unroll
    for (int first = 0; first < kPairs; first += kThreads / 8) {
      const int line = first + threadIdx.x / 8;
      const int2 pair = pairs[step % kPairSlots][line];
      const unsigned to = memory + step % S::kStages * S::kStageBytes + line * kPanelRowBytes +
                          swizzled(line, piece) * kPieceBytes;
      fetch_row<kInPanels>(to, g.feats, in_byte, share.input(pair));
      fetch_row<S::kOutPanels>(to + kInPanels * kPanelBytes, g.grad_out, out_byte,
                               share.output(pair));
    }
    fetch_pairs(step + kAhead);
    commit_copies();
  };
  for (int step = 0; step < kAhead; step++) fetch_pairs(step);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  for (int step = 0; step < kAhead; step++) fetch(step);

  float sums[kColumns / 2] = {};
  for (int step = 0; step < steps; step++) {
    await_copies<kAhead - 1>();
    fence_async_proxy();
    __syncthreads();
    const unsigned stage = memory + static_cast<unsigned>(step) % S::kStages * S::kStageBytes;
    const uint64_t feats = describe_operand(stage + threadIdx.x / 128 * kPanelBytes, kPanelBytes);
    const uint64_t grad_out = describe_operand(stage + kInPanels * kPanelBytes, kPanelBytes);
    begin_products();
#pragma unroll
    for (int line = 0; line < kPairs; line += 16) {
      warpgroup_mma<T, true>(sums, feats + line * kPanelRowBytes / 16,
                             grad_out + line * kPanelRowBytes / 16);
    }
    commit_products();
    fetch(step + kAhead);
    await_products(sums);
  }
  await_copies<0>();

  const int in =
      share.tile_in * kInPanels * kPanelChannels + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  float* upper = static_cast<float*>(g.partials) +
                 (int64_t{share.slot} * g.padded_in + in) * g.padded_out +
                 share.tile_out * kColumns + threadIdx.x % 4 * 2;
  float* lower = upper + 8 * g.padded_out;
#pragma unroll
  for (int j = 0; j < kColumns / 8; j++) {
    *reinterpret_cast<float2*>(upper + 8 * j) = {sums[4 * j], sums[4 * j + 1]};
    *reinterpret_cast<float2*>(lower + 8 * j) = {sums[4 * j + 2], sums[4 * j + 3]};
  }
#endif
}

template <typename T, int kColumns>
WeightGradientKernel describe() {
  using S = Sizes<kColumns>;
  return {sum_pair_panels<T, kColumns>,
          kThreads,
          S::kStages * S::kStageBytes + kPanelAlignment,
          S::kBlocks,
          kInPanels * kPanelChannels,
          kColumns};
}

template <typename T>
WeightGradientKernel by_width(int64_t channels_out) {
  return knob("WIDTH", pcops_round_up(channels_out, 128) % 256 == 0 ? 256 : 128) == 256
             ? describe<T, 256>()
             : describe<T, 128>();
}

}  // namespace

WeightGradientKernel hopper_weight_gradient(const pcops_sparse_weight_grad_args& a) {
  return a.dtype == PCOPS_F16 ? by_width<__half>(a.channels_out)
                              : by_width<__nv_bfloat16>(a.channels_out);
}

}  // namespace pcops
