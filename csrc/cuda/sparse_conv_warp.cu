// Sparse convolution in which each warp works alone on one group of rows, with no barrier.
//
// A product does not care in which order its terms come, so a lane's 16 bytes of a gathered row
// serve as its matrix fragment just as they are, and the weights are packed to match.
#include "cuda/knob.cuh"
#include "cuda/sparse_conv.cuh"
#include "cuda/tensor_core.cuh"

namespace pcops {
namespace {

constexpr int kStepPieces = 4, kStepBytes = kStepPieces * kPieceBytes;

// Lane 4 g + t holds piece t of rows g, g + 8, g + 16 and g + 24.
using Gathered = uint4[4];

template <typename T, int kWidth>
struct TensorCoreSums {
  static constexpr int kColumns = kWidth, kChunkPieces = kStepPieces,
                       kBlocks = kWidth == 32 ? 5 : 3;
  float sums[2][kColumns / 2] = {};

  __device__ void add(const Gathered& rows, const uint4* weights, int) {
    uint4 b[kColumns / 8];
#pragma unroll
    for (int j = 0; j < kColumns / 8; j++) b[j] = __ldg(weights + 32 * j + threadIdx.x % 32);
#pragma unroll
    for (int m = 0; m < 2; m++) {
      const uint4 upper = rows[2 * m], lower = rows[2 * m + 1];
#pragma unroll
      for (int j = 0; j < kColumns / 8; j++) {
        warp_mma<T>(sums[m] + 4 * j, {upper.x, lower.x, upper.y, lower.y}, b[j].x, b[j].y);
        warp_mma<T>(sums[m] + 4 * j, {upper.z, lower.z, upper.w, lower.w}, b[j].z, b[j].w);
      }
    }
  }

  __device__ void store(const Convolution& c, unsigned own_row, int first_column) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const unsigned row = __shfl_sync(kFullWarp, own_row, 8 * i + threadIdx.x % 32 / 4);
      store_row<T, kColumns, false>(c, row, first_column, sums[i / 2] + i % 2 * 2);
    }
  }
};

// Lane 8 r + c sums rows r + 4 i and columns c + 8 j.
template <typename T, int kWidth>
struct ExactSums {
  static constexpr int kColumns = kWidth, kChunkPieces = 1, kBlocks = 3;
  T sums[8][kColumns / 8] = {};

  __device__ void add(const Gathered& rows, const uint4* weights, int columns) {
    __shared__ Pack<T> staged[kTileGroups][kGroupRows][kStepPieces + 1];
    const int lane = threadIdx.x % 32;
    auto& own = staged[threadIdx.x / 32];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; i++)
      *reinterpret_cast<uint4*>(&own[8 * i + lane / 4][lane % 4]) = rows[i];
    __syncwarp();
#pragma unroll 2
    for (int piece = 0; piece < kStepPieces; piece++) {
      Pack<T> b[kColumns / 8];
#pragma unroll
      for (int j = 0; j < kColumns / 8; j++) {
        const uint4 bits = __ldg(weights + piece * columns + 8 * j + lane % 8);
        memcpy(&b[j], &bits, sizeof bits);
      }
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const Pack<T> a = own[4 * i + lane / 8][piece];
#pragma unroll
        for (int e = 0; e < kPieceElements<T>; e++) {
#pragma unroll
          for (int j = 0; j < kColumns / 8; j++) sums[i][j] = fma(a.at[e], b[j].at[e], sums[i][j]);
        }
      }
    }
  }

  __device__ void store(const Convolution& c, unsigned own_row, int first_column) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const unsigned row = __shfl_sync(kFullWarp, own_row, 4 * i + lane / 8);
#pragma unroll
      for (int j = 0; j < kColumns / 8; j++) {
        const int column = first_column + 8 * j + lane % 8;
        if (row - 1 >= c.rows_out || column >= c.channels_out) continue;
        T sum = sums[i][j];
        if (c.bias) sum += __ldg(static_cast<const T*>(c.bias) + column);
        if (c.residual.data) sum += __ldg(reinterpret_cast<const T*>(c.residual.at(row)) + column);
        static_cast<T*>(c.out)[int64_t{row - 1} * c.channels_out + column] = rectified(sum, c.relu);
      }
    }
  }
};

// Bypasses L1, which is for the weights, and has L2 fetch the next step's half of the line too.
__device__ uint4 gather_piece(const char* from) {
  uint4 piece;
  asm("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
      : "l"(from));
  return piece;
}

// Adds the product of one offset, at which this lane's row reads `own_input`.
template <typename Sums>
__device__ void add_offset(const Convolution& c, Sums& sums, unsigned own_input,
                           const uint4* weights) {
  const int lane = threadIdx.x % 32;
  unsigned inputs[4];
#pragma unroll
  for (int i = 0; i < 4; i++) inputs[i] = __shfl_sync(kFullWarp, own_input, 8 * i + lane / 4);
#pragma unroll 1
  for (unsigned first = 0; first < c.feats.pitch; first += kStepBytes) {
    const unsigned byte = first + lane % 4 * kPieceBytes;
    Gathered rows = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (c.feats.has(inputs[i]) && byte < c.feats.pitch)
        rows[i] = gather_piece(c.feats.at(inputs[i]) + byte);
    }
    sums.add(rows, weights, c.layout.columns);
    weights += c.layout.columns * kStepPieces;
  }
}

template <typename Sums>
__global__ void __launch_bounds__(kTileRows, Sums::kBlocks)
    convolve_groups(const __grid_constant__ Convolution c) {
  const PlanTile<const int32_t> tile(c.plan, c.offsets, blockIdx.x / c.column_blocks);
  const int first_column = blockIdx.x % c.column_blocks * Sums::kColumns;
  const int64_t per_offset = int64_t{c.layout.chunks} * c.layout.columns * Sums::kChunkPieces;
  const uint4* weights = c.weights + first_column * Sums::kChunkPieces;
  const unsigned own_row = __ldg(tile.outputs() + threadIdx.x);
  Sums sums;
  for (int word = 0; 32 * word < c.offsets; word++) {
    unsigned mask = __ldg(tile.masks(word) + threadIdx.x / 32) & existing_offsets(c.offsets, word);
    const auto lowest = [&] { return 32 * word + __ffs(mask) - 1; };
    const auto read_input = [&] {
      return mask != 0 ? __ldg(tile.inputs(lowest()) + threadIdx.x) : 0;
    };
    for (unsigned next = read_input(); mask != 0;) {
      const unsigned input = next;
      const int k = lowest();
      mask &= mask - 1;
      next = read_input();
      add_offset(c, sums, input, weights + k * per_offset);
    }
  }
  sums.store(c, own_row, first_column);
}

template <typename Sums>
ConvolutionKernel describe(const Convolution& c) {
  const auto blocks = static_cast<int>(pcops_ceil_div(c.channels_out, Sums::kColumns));
  const auto steps = static_cast<int>(pcops_max(pcops_ceil_div(c.feats.pitch, kStepBytes), 1));
  const WeightLayout layout = {steps * kStepPieces / Sums::kChunkPieces, blocks * Sums::kColumns,
                               Sums::kChunkPieces, Sums::kChunkPieces == kStepPieces, false};
  return {
      convolve_groups<Sums>, {static_cast<unsigned>(c.tiles) * blocks, kTileRows}, layout, blocks};
}

template <int W>
struct Tight : TensorCoreSums<__half, W> {
  static constexpr int kBlocks = W == 32 ? 6 : 4;
};

template <template <typename, int> typename Sums, typename T>
ConvolutionKernel by_width(const Convolution& c) {
  const bool narrow =
      knob("NARROW", c.channels_out <= 32 || (c.channels_out > 64 && c.channels_out <= 96));
  return narrow ? describe<Sums<T, 32>>(c) : describe<Sums<T, 64>>(c);
}

}  // namespace

ConvolutionKernel warp_convolution(const Convolution& c, pcops_dtype dtype, bool tensor_cores) {
  if (knob("TIGHT", 0))
    return c.channels_out <= 32 ? describe<Tight<32>>(c) : describe<Tight<64>>(c);
  if (dtype == PCOPS_F16) return by_width<TensorCoreSums, __half>(c);
  if (dtype == PCOPS_BF16) return by_width<TensorCoreSums, __nv_bfloat16>(c);
  if (dtype == PCOPS_F64) return describe<ExactSums<double, 32>>(c);
  return tensor_cores ? by_width<TensorCoreSums, float>(c) : by_width<ExactSums, float>(c);
}

}  // namespace pcops
