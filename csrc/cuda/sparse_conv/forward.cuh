// What the two sparse convolution kernels share. Both are an output-stationary implicit GEMM: they
// keep a tile of output rows in registers, and add one product for each offset that the tile reads
// at, in ascending order.
#pragma once

#include "cuda/sparse_conv/operands.cuh"
#include "cuda/sparse_conv/plan.cuh"

namespace pcops {

// Packed weights are (offset, chunk, column, piece): a chunk is `pieces` pieces of input channels.
// Chunks and columns are padded with zeros.
struct WeightLayout {
  int chunks, columns, pieces;
  bool permuted;    // columns are permuted as `output_column` says
  bool for_panels;  // pieces are swizzled
};

struct Convolution {
  const int32_t* plan;
  int offsets, tiles, column_blocks;
  Rows feats;
  WeightLayout layout;
  const uint4* weights;
  const void* bias;  // Real<T>, padded like the columns; or null
  Rows residual;     // `data` may be null
  void* out;
  unsigned rows_out;
  int channels_out;
  bool whole_pieces;  // out can be written in aligned pieces
  bool relu;
  unsigned* next_item;  // starts at 0
};

// Tensor cores leave a thread two adjacent columns of every eight. With the weights' columns in
// this order, those add up to whole pieces of an output row.
template <typename T>
__device__ int output_column(int column) {
  constexpr int kSpan = 4 * kPieceElements<T>;
  const int within = column % kSpan;
  return column - within + within % 8 / 2 * kPieceElements<T> + within / 8 * 2 + within % 2;
}

// NaN stays NaN.
template <typename T>
__device__ T rectified(T x, bool relu) {
  if constexpr (kCompilingForAmpere && std::is_same_v<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(relu ? 0 : -INFINITY));
    return x;
  }
  return relu && x < 0 ? 0 : x;
}

// Finishes and stores the piece of a row that starts at `column`.
template <typename T, bool kWholePieces>
__device__ __forceinline__ void store_piece(const Convolution& c, T* row, int column,
                                            const float* sums, uint4 residual_bits) {
  constexpr int kWidth = kPieceElements<T>;
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; i++) values[i] = sums[i / 2 * 4 + i % 2];
  if (c.bias) {
#pragma unroll
    for (int i = 0; i < kWidth; i += 4) {
      const float4 bias = __ldg(static_cast<const float4*>(c.bias) + (column + i) / 4);
      values[i] += bias.x, values[i + 1] += bias.y, values[i + 2] += bias.z,
          values[i + 3] += bias.w;
    }
  }
  Pack<T> piece;
  if (c.residual.data) {
    memcpy(&piece, &residual_bits, sizeof piece);
#pragma unroll
    for (int i = 0; i < kWidth; i++) values[i] += static_cast<float>(piece.at[i]);
  }
#pragma unroll
  for (int i = 0; i < kWidth; i++) piece.at[i] = static_cast<T>(rectified(values[i], c.relu));
  if (kWholePieces || c.whole_pieces) {
    if (column < c.channels_out) *reinterpret_cast<Pack<T>*>(row + column) = piece;
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i++) {
      if (column + i < c.channels_out) row[column + i] = piece.at[i];
    }
  }
}

// Stores this thread's part of the output `rows`, counted from 1, from `first_column` on. Each two
// rows have their sums in one array, as tensor cores leave them.
template <typename T, int kColumns, bool kWholePieces, int kRows>
__device__ __forceinline__ void store_rows(const Convolution& c, const unsigned (&rows)[kRows],
                                           int first_column,
                                           const float (&sums)[kRows / 2][kColumns / 2]) {
  constexpr int kWidth = kPieceElements<T>, kSpan = 4 * kWidth, kPieces = kColumns / kSpan;
  // The loads of a batch overlap; all of a wide tile's would not fit in registers.
  constexpr int kBatch = kColumns > 128 ? 2 : kRows == 2 && sizeof(T) == 2 ? 2 * kPieces : 4;
  static_assert(kRows * kPieces % kBatch == 0);
  const int own_column = first_column + threadIdx.x % 4 * kWidth;
#pragma unroll
  for (int first = 0; first < kRows * kPieces; first += kBatch) {
    uint4 residuals[kBatch] = {};
    if (c.residual.data) {
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        const unsigned row = rows[(first + i) / kPieces];
        const int column = own_column + (first + i) % kPieces * kSpan;
        if (c.residual.has(row) && column < c.channels_out) {
          residuals[i] =
              __ldcg(reinterpret_cast<const uint4*>(c.residual.at(row) + column * sizeof(T)));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const int r = (first + i) / kPieces, piece = (first + i) % kPieces;
      if (rows[r] - 1 >= c.rows_out) continue;
      store_piece<T, kWholePieces>(
          c, static_cast<T*>(c.out) + int64_t{rows[r] - 1} * c.channels_out,
          own_column + piece * kSpan, sums[r / 2] + r % 2 * 2 + piece * 2 * kWidth, residuals[i]);
    }
  }
}

// A kernel, with the launch and the weights that it needs.
struct ConvolutionKernel {
  void (*function)(Convolution);
  Shape shape;
  WeightLayout layout;
  int column_blocks;
};

// For every GPU, type and shape.
ConvolutionKernel warp_convolution(const Convolution& c, pcops_dtype dtype, bool tensor_cores);
// From Ampere on, for outputs in whole pieces and every type but double.
ConvolutionKernel tile_convolution(const Convolution& c, pcops_dtype dtype, bool tensor_cores,
                                   const DeviceInfo& device);
// The same for float32 with wgmma, whose weights are packed by store_split_weights.
ConvolutionKernel split_convolution(const Convolution& c, const DeviceInfo& device);

}  // namespace pcops
