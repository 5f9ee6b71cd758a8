// Pads a feature matrix whose rows are not whole 16-byte pieces, and strips that padding.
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

// A thread writes 16 bytes of the dense matrix, which may span rows.
__global__ void strip_rows(Rows padded, int row_units, uint16_t* to) {
  constexpr int kUnits = kPieceElements<uint16_t>;
  const int64_t first = thread_index() * kUnits, end = int64_t{padded.count} * row_units;
  const int64_t row = first / row_units;
  const auto* from = reinterpret_cast<const uint16_t*>(padded.data + row * padded.pitch);
  int column = static_cast<int>(first - row * row_units);
  Pack<uint16_t> units;
#pragma unroll
  for (int i = 0; i < kUnits; i++) {
    units.at[i] = first + i < end ? from[column] : 0;
    if (++column == row_units) column = 0, from += padded.pitch / 2;
  }
  if (first + kUnits <= end && aligned(to, kPieceBytes)) {
    *reinterpret_cast<Pack<uint16_t>*>(to + first) = units;
    return;
  }
#pragma unroll
  for (int i = 0; i < kUnits; i++) {
    if (first + i < end) to[first + i] = units.at[i];
  }
}

}  // namespace

pcops_status from_pieces(pcops_context* ctx, const Rows& padded, int64_t row_bytes, void* data) {
  return launch(ctx, strip_rows, over(pcops_ceil_div(padded.count * row_bytes, kPieceBytes)),
                padded, static_cast<int>(row_bytes / 2), static_cast<uint16_t*>(data));
}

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
