// The weight gradient on any GPU. Each warp of a block sums its own pairs into the whole tile,
// through its own ring of stages, so the loop needs no barrier.
#include "cuda/sparse_conv/ptx/mma_f64.cuh"
#include "cuda/sparse_conv/weight_grad.cuh"

namespace pcops {
namespace {

// Turing's shared memory holds fewer warps.
constexpr int warps_of(bool ampere) { return ampere ? 4 : 3; }
constexpr int kWarps = warps_of(kCompilingForAmpere), kStages = 4, kAhead = kStages - 1;
constexpr int kBlocks = 2;  // on one multiprocessor

// One row of each of a step's pairs. The pieces of a row are permuted, so that the tensor cores'
// fragments meet no bank conflict.
template <typename T, int kWidth>
struct Lines {
  static constexpr int kPairs = 2048 / (kWidth * sizeof(T));
  T elements[kPairs][kWidth];

  __device__ const T& at(unsigned pair, unsigned channel) const {
    const unsigned piece = sizeof(T) > 2 ? pair % 4 * 2 : kWidth == 32 ? pair / 2 % 4 : pair % 8;
    return elements[pair][channel ^ piece * kPieceElements<T>];
  }
};

template <typename T, int kWidth>
struct Stage {
  static constexpr int kPairs = Lines<T, kWidth>::kPairs;
  Lines<T, kWidth> feats, grad_out;
};

template <typename T, int kWidth>
struct alignas(128) WarpMemory {
  union {
    Stage<T, kWidth> stages[kStages];
    Real<T> sums[kWidth][kWidth + 8];
  };
  int2 pairs[2 * kStages][Stage<T, kWidth>::kPairs];
};

// Tiles of 16 input by 8 output channels, each laid out as warp_mma's result.
template <typename T, int kWidth>
using Sums = Real<T>[kWidth / 16][kWidth / 8][4];

template <typename T, int kWidth>
__device__ void add_halves(Sums<T, kWidth>& sums, const Stage<T, kWidth>& stage) {
  const unsigned row = threadIdx.x % 8, matrix = lane_index() / 8;
#pragma unroll
  for (int first = 0; first < stage.kPairs; first += 16) {
    uint4 a[kWidth / 16];
#pragma unroll
    for (int m = 0; m < kWidth / 16; m++)
      a[m] = load_transposed(
          shared_address(&stage.feats.at(first + matrix / 2 * 8 + row, 16 * m + matrix % 2 * 8)));
#pragma unroll
    for (int j = 0; j < kWidth / 8; j += 2) {
      const uint4 b = load_transposed(
          shared_address(&stage.grad_out.at(first + matrix % 2 * 8 + row, 8 * j + matrix / 2 * 8)));
#pragma unroll
      for (int m = 0; m < kWidth / 16; m++) {
        warp_mma<T>(sums[m][j], a[m], b.x, b.y);
        warp_mma<T>(sums[m][j + 1], a[m], b.z, b.w);
      }
    }
  }
}

// TF32 or double.
template <typename T, int kWidth>
__device__ void add_reals(Sums<T, kWidth>& sums, const Stage<T, kWidth>& stage) {
  const int g = lane_index() / 4;
#pragma unroll
  for (int first = 0; first < stage.kPairs; first += 8) {
    const int pair = first + threadIdx.x % 4;
    const auto x = [&](int p, int channel) { return stage.feats.at(pair + p, channel + g); };
    const auto y = [&](int p, int channel) { return stage.grad_out.at(pair + p, channel + g); };
#pragma unroll
    for (int m = 0; m < kWidth / 16; m++) {
      const T a[4] = {x(0, 16 * m), x(0, 16 * m + 8), x(4, 16 * m), x(4, 16 * m + 8)};
#pragma unroll
      for (int j = 0; j < kWidth / 8; j++) {
        if constexpr (std::is_same_v<T, double>) {
          warp_mma_f64(sums[m][j], a, y(0, 8 * j), y(4, 8 * j));
        } else {
          const auto bits = [](float value) { return rounded_to_tf32(__float_as_uint(value)); };
          warp_mma<float>(sums[m][j], {bits(a[0]), bits(a[1]), bits(a[2]), bits(a[3])},
                          bits(y(0, 8 * j)), bits(y(4, 8 * j)));
        }
      }
    }
  }
}

template <typename T, int kWidth>
__device__ void add_exactly(Sums<T, kWidth>& sums, const Stage<T, kWidth>& stage) {
  const int g = lane_index() / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int pair = 0; pair < stage.kPairs; pair++) {
#pragma unroll
    for (int j = 0; j < kWidth / 8; j++) {
      const auto y = *reinterpret_cast<const Pack<T, 2>*>(&stage.grad_out.at(pair, 8 * j + 2 * t));
#pragma unroll
      for (int m = 0; m < kWidth / 16; m++) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          sums[m][j][i] =
              fma(stage.feats.at(pair, 16 * m + i / 2 * 8 + g), y.at[i % 2], sums[m][j][i]);
      }
    }
  }
}

// Adds the warps' sums in order, and writes them to the block's slot.
template <typename T, int kWidth>
__device__ void store_tile(const WeightGradient& g, const Assignment& work,
                           const Sums<T, kWidth>& sums, WarpMemory<T, kWidth>* warps) {
  using Two = Pack<Real<T>, 2>;
  auto& own = warps[warp_index()].sums;
#pragma unroll
  for (int row = 0; row < kWidth / 8; row++) {
#pragma unroll
    for (int j = 0; j < kWidth / 8; j++) {
      const Real<T>* two = sums[row / 2][j] + row % 2 * 2;
      *reinterpret_cast<Two*>(&own[8 * row + lane_index() / 4][8 * j + threadIdx.x % 4 * 2]) = {
          two[0], two[1]};
    }
  }
  __syncthreads();
  Real<T>* tile = static_cast<Real<T>*>(g.partials) +
                  (int64_t{work.slot} * g.padded_in + work.tile_in * kWidth) * g.padded_out +
                  work.tile_out * kWidth;
#pragma unroll 4
  for (int i = threadIdx.x; i < kWidth * kWidth; i += 32 * kWarps) {
    Real<T> sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++) sum += warps[warp].sums[i / kWidth][i % kWidth];
    tile[int64_t{i / kWidth} * g.padded_out + i % kWidth] = sum;
  }
}

template <typename T, int kWidth, bool kTensorCores>
__global__ void __launch_bounds__(32 * kWarps, kBlocks)
    sum_pairs(const __grid_constant__ WeightGradient g) {
  constexpr int kPairs = Stage<T, kWidth>::kPairs, kLinePieces = kWidth / kPieceElements<T>;
  extern __shared__ __align__(128) int4 memory[];
  auto* warps = reinterpret_cast<WarpMemory<T, kWidth>*>(memory);
  const int lane = lane_index(), warp = warp_index();
  auto& own = warps[warp];
  const Assignment work = find_assignment(g);
  if (work.parts == 0) return;
  const int64_t first_pair = (work.part * kWarps + warp) * kPairs,
                stride = work.parts * kWarps * kPairs;
  const int steps = static_cast<int>((work.count - first_pair + stride - 1) / stride);
  const int channel = lane % kLinePieces * kPieceElements<T>;
  const Rows feats = from_byte(g.feats, (work.tile_in * kWidth + channel) * sizeof(T));
  const Rows grad_out = from_byte(g.grad_out, (work.tile_out * kWidth + channel) * sizeof(T));

  // A step's pairs arrive kAhead steps before its rows do, by the same kind of copy.
  const auto fetch_pairs = [&](unsigned step) {
    if (lane < kPairs)
      work.fetch(&own.pairs[step % (2 * kStages)][lane], first_pair + step * stride + lane);
  };
  const auto fetch_rows = [&](unsigned step) {
    auto& stage = own.stages[step % kStages];
#pragma unroll
    for (int i = 0; i < kPairs; i += 32 / kLinePieces) {
      const int line = i + lane / kLinePieces;
      const int2 pair = own.pairs[step % (2 * kStages)][line];
      const unsigned in = work.input(pair), out = work.output(pair);
      copy_or_zero(shared_address(&stage.feats.at(line, channel)), feats.at(in), feats.has(in));
      copy_or_zero(shared_address(&stage.grad_out.at(line, channel)), grad_out.at(out),
                   grad_out.has(out));
    }
  };
  for (int step = 0; step < kAhead; step++) fetch_pairs(step);
  commit_copies();
  await_copies<0>();
  Sums<T, kWidth> sums = {};
#pragma unroll 1
  for (int step = -kAhead; step < steps; step++) {
    await_copies<kAhead - 1>();
    __syncwarp();
    fetch_rows(step + kAhead);
    fetch_pairs(step + 2 * kAhead);
    commit_copies();
    if (step < 0) continue;
    const auto& stage = own.stages[static_cast<unsigned>(step) % kStages];
    if constexpr (!kTensorCores) {
      add_exactly<T, kWidth>(sums, stage);
    } else if constexpr (sizeof(T) == 2) {
      add_halves<T, kWidth>(sums, stage);
    } else {
      add_reals<T, kWidth>(sums, stage);
    }
  }
  await_copies<0>();
  __syncwarp();
  store_tile<T, kWidth>(g, work, sums, warps);
}

template <typename T, int kWidth, bool kTensorCores>
WeightGradientKernel describe(const DeviceInfo& device) {
  const int warps = warps_of(device.ampere), bytes = warps * sizeof(WarpMemory<T, kWidth>);
  return {sum_pairs<T, kWidth, kTensorCores>, 32 * warps, bytes, kBlocks, kWidth, kWidth};
}

template <typename T, bool kTensorCores>
WeightGradientKernel by_width(const pcops_sparse_weight_grad_args& a, const DeviceInfo& device) {
  const bool narrow = pcops_min(a.channels_in, a.channels_out) <= 32;
  return narrow ? describe<T, 32, kTensorCores>(device) : describe<T, 64, kTensorCores>(device);
}

}  // namespace

WeightGradientKernel warp_weight_gradient(const pcops_sparse_weight_grad_args& a,
                                          const DeviceInfo& device) {
  if (a.dtype == PCOPS_F16) return by_width<__half, true>(a, device);
  if (a.dtype == PCOPS_BF16) return by_width<__nv_bfloat16, true>(a, device);
  if (a.dtype == PCOPS_F64) return describe<double, 32, true>(device);
  return a.tf32 && device.ampere ? by_width<float, true>(a, device)
                                 : by_width<float, false>(a, device);
}

}  // namespace pcops
