// Feature matrices as the sparse convolution kernels read them: in aligned 16-byte pieces.
#pragma once

#include "cuda/base/runtime.cuh"

namespace pcops {

constexpr int kPieceBytes = 16;

template <typename T>
constexpr int kPieceElements = kPieceBytes / sizeof(T);

struct Rows {
  const char* data;
  unsigned count, pitch;  // in bytes; whole pieces, with zeros after the last channel

  // Both take a row as plans and pair lists store it, from 1.
  __device__ bool has(unsigned row) const { return row - 1 < count; }
  // The first row stands in for a missing one, so that even a copy of no bytes has a real source.
  __device__ const char* at(unsigned row) const {
    return data + uint64_t{has(row) ? row - 1 : 0} * pitch;
  }
};

// `rows` from byte `first` of each row on; no row at all if that is past their end.
__device__ inline Rows from_byte(Rows rows, unsigned first) {
  return {rows.data + first, first < rows.pitch ? rows.count : 0, rows.pitch};
}

// Describes a dense matrix, or a padded copy in scratch if its rows are not whole aligned pieces.
pcops_status in_pieces(pcops_context* ctx, const void* data, int64_t rows, int64_t row_bytes,
                       Rows* result);

// Copies the first `row_bytes` of each of `padded`'s rows to a dense matrix.
pcops_status from_pieces(pcops_context* ctx, const Rows& padded, int64_t row_bytes, void* data);

}  // namespace pcops
