// What the two sparse convolution kernels share. Both keep a tile of output rows in registers, and
// add one product for each offset that the tile reads at, in ascending order.
#pragma once

#include "cuda/sparse_plan.cuh"
#include "cuda/sparse_rows.cuh"

namespace pcops {

// Packed weights are (offset, chunk, column, piece): a chunk is `pieces` pieces of input channels.
// Chunks and columns are padded with zeros.
struct WeightLayout {
  int chunks, columns, pieces;
  bool for_tensor_cores;  // columns are permuted as `output_column` says
  bool for_panels;        // pieces are swizzled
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
  int item_flags;
  bool streaming;       // out is too large for L2, and should not push the features out of it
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

// Both keep NaN.
__device__ inline float rectified(float x, bool relu) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(relu ? 0 : -INFINITY));
  return x;
}
__device__ inline double rectified(double x, bool relu) { return relu && x < 0 ? 0 : x; }

// Finishes and stores the piece of a row that starts at `column`.
template <typename T, bool kWholePieces>
__device__ __forceinline__ void store_piece(const Convolution& c, T* row, int column,
                                            const float* sums, uint4 residual_bits) {
  constexpr int kWidth = kPieceElements<T>;
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; i++) values[i] = sums[i / 2 * 4 + i % 2];
  if (c.bias) {
    const auto bias =
        *reinterpret_cast<const Pack<float, kWidth>*>(static_cast<const float*>(c.bias) + column);
#pragma unroll
    for (int i = 0; i < kWidth; i++) values[i] += bias.at[i];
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
    uint4 bits;
    memcpy(&bits, &piece, sizeof bits);
    auto* to = reinterpret_cast<uint4*>(row + column);
    if (column < c.channels_out && c.streaming) __stcs(to, bits);
    if (column < c.channels_out && !c.streaming) *to = bits;
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i++) {
      if (column + i < c.channels_out) row[column + i] = piece.at[i];
    }
  }
}

// Stores output row `row`, counted from 1, whose sums from `first_column` on are sums[4 j] and
// sums[4 j + 1] as tensor cores leave them.
template <typename T, int kColumns, bool kWholePieces>
__device__ __forceinline__ void store_row(const Convolution& c, unsigned row, int first_column,
                                          const float* sums) {
  constexpr int kWidth = kPieceElements<T>, kSpan = 4 * kWidth, kPieces = kColumns / kSpan;
  // The loads of a batch overlap; all of a wide row's would not fit in registers.
  constexpr int kBatch = kPieces <= 4 ? kPieces : 2;
  if (row - 1 >= c.rows_out) return;
  T* out = static_cast<T*>(c.out) + int64_t{row - 1} * c.channels_out;
  const int own_column = first_column + threadIdx.x % 4 * kWidth;
#pragma unroll
  for (int first = 0; first < kPieces; first += kBatch) {
    uint4 residuals[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const int column = own_column + (first + i) * kSpan;
      if (c.residual.data && column < c.channels_out) {
        residuals[i] =
            __ldg(reinterpret_cast<const uint4*>(c.residual.at(row) + column * sizeof(T)));
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      store_piece<T, kWholePieces>(c, out, own_column + (first + i) * kSpan,
                                   sums + (first + i) * 2 * kWidth, residuals[i]);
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
// For tensor cores, and outputs in whole pieces.
ConvolutionKernel tile_convolution(const Convolution& c, pcops_dtype dtype,
                                   const DeviceInfo& device);

}  // namespace pcops
