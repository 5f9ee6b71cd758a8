// Pads a feature matrix whose rows are not whole 16-byte pieces.
#include "cuda/sparse_conv/operands.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

__global__ void pad_rows(const uint16_t* from, int64_t pieces, int row_units, int row_pieces,
                         Pack<uint16_t>* to) {
  constexpr int kUnits = kPieceElements<uint16_t>;
  for (int64_t piece = thread_index(); piece < pieces; piece += thread_count()) {
    const int64_t row = piece / row_pieces;
    const int first = static_cast<int>(piece - row * row_pieces) * kUnits;
    Pack<uint16_t> units;
#pragma unroll
    for (int i = 0; i < kUnits; i++)
      units.at[i] = first + i < row_units ? from[row * row_units + first + i] : 0;
    to[piece] = units;
  }
}

}  // namespace

pcops_status in_pieces(pcops_context* ctx, const void* data, int64_t rows, int64_t row_bytes,
                       Rows* result) {
  const auto row_pieces = static_cast<int>(pcops_ceil_div(row_bytes, kPieceBytes));
  *result = {static_cast<const char*>(data), static_cast<unsigned>(rows),
             static_cast<unsigned>(row_pieces * kPieceBytes)};
  if (result->pitch == row_bytes && aligned(data, kPieceBytes)) return PCOPS_OK;
  const int64_t pieces = rows * row_pieces;
  Pack<uint16_t>* copy;
  PCOPS_TRY_ALLOCATE(ctx, copy, pieces);
  result->data = reinterpret_cast<const char*>(copy);
  return launch(ctx, pad_rows, {blocks_for(pieces, kThreads), kThreads},
                static_cast<const uint16_t*>(data), pieces, static_cast<int>(row_bytes / 2),
                row_pieces, copy);
}

}  // namespace pcops
