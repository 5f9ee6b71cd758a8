// Sparse convolution in which each warp works alone on one group of rows, with no barrier.
//
// A product does not care in which order its terms come, so a lane's 16 bytes of a gathered row
// serve as its matrix fragment just as they are, and the weights are packed to match.
#include "cuda/sparse_conv/forward.cuh"
#include "cuda/sparse_conv/ptx/mma.cuh"
#include "cuda/sparse_conv/ptx/mma_f64.cuh"

namespace pcops {
namespace {

constexpr int kColumns = 32;
constexpr int kStepPieces = 4, kStepBytes = kStepPieces * kPieceBytes;

// Lane 4 g + t holds piece t of rows g, g + 8, g + 16 and g + 24.
using Gathered = uint4[4];

template <typename T>
struct TensorCoreSums {
  static constexpr int kChunkPieces = kStepPieces;
  static constexpr int kBlocks = 4;  // on one multiprocessor
  float sums[2][kColumns / 2] = {};

  __device__ void add(const Gathered& rows, const uint4* weights, int) {
    uint4 b[kColumns / 8];
#pragma unroll
    for (int j = 0; j < kColumns / 8; j++) b[j] = __ldg(weights + 32 * j + lane_index());
#pragma unroll
    for (int m = 0; m < 2; m++) {
      const uint4 upper = as_operand<T>(rows[2 * m]), lower = as_operand<T>(rows[2 * m + 1]);
#pragma unroll
      for (int j = 0; j < kColumns / 8; j++) {
        warp_mma<T>(sums[m] + 4 * j, {upper.x, lower.x, upper.y, lower.y}, b[j].x, b[j].y);
        warp_mma<T>(sums[m] + 4 * j, {upper.z, lower.z, upper.w, lower.w}, b[j].z, b[j].w);
      }
    }
  }

  __device__ void store(const Convolution& c, unsigned own_row, int first_column) {
    unsigned rows[4];
#pragma unroll
    for (int i = 0; i < 4; i++) rows[i] = __shfl_sync(kFullWarp, own_row, 8 * i + lane_index() / 4);
    store_rows<T, kColumns, false>(c, rows, first_column, sums);
  }
};

// Finishes and stores one element. `row` counts from 1.
template <typename T>
__device__ void store_element(const Convolution& c, unsigned row, int column, T sum) {
  if (row - 1 >= c.rows_out || column >= c.channels_out) return;
  if (c.bias) sum += __ldg(static_cast<const T*>(c.bias) + column);
  if (c.residual.data) sum += reinterpret_cast<const T*>(c.residual.at(row))[column];
  static_cast<T*>(c.out)[int64_t{row - 1} * c.channels_out + column] = rectified(sum, c.relu);
}

struct DoubleSums {
  static constexpr int kChunkPieces = kStepPieces, kBlocks = 3;
  double sums[2][kColumns / 8][4] = {};

  __device__ static double2 doubles(uint4 bits) {
    return {__hiloint2double(bits.y, bits.x), __hiloint2double(bits.w, bits.z)};
  }

  __device__ void add(const Gathered& rows, const uint4* weights, int) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; j++) {
      const double2 b = doubles(__ldg(weights + 32 * j + lane_index()));
#pragma unroll
      for (int m = 0; m < 2; m++) {
        const double2 upper = doubles(rows[2 * m]), lower = doubles(rows[2 * m + 1]);
        warp_mma_f64(sums[m][j], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
      }
    }
  }

  __device__ void store(const Convolution& c, unsigned own_row, int first_column) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const unsigned row = __shfl_sync(kFullWarp, own_row, 8 * i + lane_index() / 4);
#pragma unroll
      for (int n = 0; n < kColumns / 4; n++) {
        const int column = first_column + n / 2 * 8 + lane_index() % 4 * 2 + n % 2;
        store_element(c, row, column, sums[i / 2][n / 2][i % 2 * 2 + n % 2]);
      }
    }
  }
};

// Lane 8 r + c sums rows r + 4 i and columns c + 8 j.
struct FloatSums {
  using T = float;
  static constexpr int kChunkPieces = 1, kBlocks = 3;
  T sums[8][kColumns / 8] = {};

  __device__ void add(const Gathered& rows, const uint4* weights, int columns) {
    __shared__ Pack<T> staged[kTileGroups][kGroupRows][kStepPieces + 1];
    const int lane = lane_index();
    auto& own = staged[warp_index()];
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
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const unsigned row = __shfl_sync(kFullWarp, own_row, 4 * i + lane / 8);
#pragma unroll
      for (int j = 0; j < kColumns / 8; j++) {
        store_element(c, row, first_column + 8 * j + lane % 8, sums[i][j]);
      }
    }
  }
};

// Bypasses L1, which is for the weights.
__device__ uint4 gather_piece(const char* from) {
  uint4 piece;
  asm("ld.global.nc.L1::no_allocate.L2::64B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
      : "l"(from));
  return piece;
}

// One step through a group's offsets, and through the channels of each.
struct Step {
  unsigned offsets;  // a mask of those that are left; the lowest is this step's
  int index;

  __device__ int offset() const { return __ffs(offsets) - 1; }
  __device__ Step next(int steps) const {
    return index + 1 < steps ? Step{offsets, index + 1} : Step{offsets & (offsets - 1), 0};
  }
};

// What the rows of a tile read at the offsets of one mask.
using Inputs = unsigned[32][kTileRows];

__device__ void gather(const Convolution& c, const Inputs& inputs, Step step, Gathered& rows) {
  const Rows feats = from_byte(c.feats, step.index * kStepBytes + threadIdx.x % 4 * kPieceBytes);
  const int first = warp_index() * kGroupRows + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const unsigned input = step.offsets != 0 ? inputs[step.offset()][first + 8 * i] : 0;
    rows[i] = {};
    if (feats.has(input)) rows[i] = gather_piece(feats.at(input));
  }
}

// A group is bound by the latency of dependent loads, so it reads all its inputs at once, and then
// the rows of two steps at a time.
template <typename Sums>
__global__ void __launch_bounds__(kTileRows, Sums::kBlocks)
    convolve_groups(const __grid_constant__ Convolution c) {
  __shared__ Inputs staged;
  auto& inputs =
      *static_cast<Inputs*>(__cvta_shared_to_generic(in_register(shared_address(staged))));
  const PlanTile<const int32_t> tile(c.plan, c.offsets, blockIdx.x / c.column_blocks);
  const int first_column = blockIdx.x % c.column_blocks * kColumns;
  const int steps = c.layout.chunks * Sums::kChunkPieces / kStepPieces;
  const unsigned own_row = __ldg(tile.outputs() + threadIdx.x);
  Sums sums;
  for (int word = 0; 32 * word < c.offsets; word++) {
    const unsigned mask =
        __ldg(tile.masks(word) + warp_index()) & existing_offsets(c.offsets, word);
    __syncwarp();
    for (Step step = {mask}; step.offsets != 0; step = step.next(1)) {
      copy_or_zero<4>(shared_address(&inputs[step.offset()][threadIdx.x]),
                      tile.inputs(32 * word + step.offset()) + threadIdx.x, true);
    }
    await_all_copies();
    __syncwarp();
    const auto add = [&](Step step, const Gathered& rows) {
      const int64_t earlier = int64_t{32 * word + step.offset()} * steps + step.index;
      sums.add(rows,
               c.weights + earlier * (c.layout.columns * kStepPieces) +
                   first_column * Sums::kChunkPieces,
               c.layout.columns);
    };
    for (Step first = {mask}; first.offsets != 0;) {
      const Step second = first.next(steps);
      Gathered rows[2];
      gather(c, inputs, first, rows[0]);
      gather(c, inputs, second, rows[1]);
      add(first, rows[0]);
      if (second.offsets != 0) add(second, rows[1]);
      first = second.next(steps);
    }
  }
  sums.store(c, own_row, first_column);
}

template <typename Sums>
ConvolutionKernel describe(const Convolution& c) {
  const auto blocks = static_cast<int>(pcops_ceil_div(c.channels_out, kColumns));
  const auto steps = static_cast<int>(pcops_max(pcops_ceil_div(c.feats.pitch, kStepBytes), 1));
  const WeightLayout layout = {steps * kStepPieces / Sums::kChunkPieces, blocks * kColumns,
                               Sums::kChunkPieces, Sums::kChunkPieces == kStepPieces, false};
  return {
      convolve_groups<Sums>, {static_cast<unsigned>(c.tiles) * blocks, kTileRows}, layout, blocks};
}

}  // namespace

ConvolutionKernel warp_convolution(const Convolution& c, pcops_dtype dtype, bool tensor_cores) {
  if (dtype == PCOPS_F16) return describe<TensorCoreSums<__half>>(c);
  if (dtype == PCOPS_BF16) return describe<TensorCoreSums<__nv_bfloat16>>(c);
  if (dtype == PCOPS_F64) return describe<DoubleSums>(c);
  return tensor_cores ? describe<TensorCoreSums<float>>(c) : describe<FloatSums>(c);
}

}  // namespace pcops
