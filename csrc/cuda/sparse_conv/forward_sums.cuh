// The implicit GEMM's inner loop: three ways for eight warps to sum a tile. Each adds one stage at
// a time: a panel of gathered rows, and after it a panel with a row of weights for each output
// column.
//
// - kColumns is the tile's width, and kRows rows are multiplied or skipped together.
// - One warp sums kOwnRows rows by kOwnColumns columns.
// - kBlocks blocks share a multiprocessor, each with at most kStagesBytes of stages.
// - add<kProducts> takes the first 32 kProducts bytes of each row of the panels.
#pragma once

#include "cuda/sparse_conv/forward.cuh"
#include "cuda/sparse_conv/ptx/wgmma.cuh"

namespace pcops {

constexpr int kMultiplierWarps = 8;
constexpr int kPanelPieces = kPanelRowBytes / kPieceBytes, kRowsBytes = kTileRows * kPanelRowBytes;

// On Hopper, each of two warpgroups sums half of the rows. It waits for each stage's products,
// while the other one keeps the tensor cores busy. The barrier alone orders the copies before them.
template <typename Element, int kWidth>
struct WarpgroupSums {
  using T = Element;
  static constexpr bool kHopper = true;
  static constexpr int kColumns = kWidth, kRows = 64, kOwnColumns = kWidth, kOwnRows = 16;
  static constexpr int kBlocks = kColumns <= 64 ? 2 : 1;
  static constexpr int kStagesBytes = 200 * 1024 / kBlocks, kAlignment = kPanelAlignment;
  float sums[1][kColumns / 2] = {};

  template <int kProducts>
  __device__ void add(unsigned stage, int warp) {
    const unsigned rows = describe_operand(stage) + warp / 4 * kRows * kPanelRowBytes / 16;
    const unsigned weights = describe_operand(stage) + kRowsBytes / 16;
    begin_products();
#pragma unroll
    for (int i = 0; i < kProducts; i++)
      warpgroup_mma<T, false>(sums[0], rows + 2 * i, weights + 2 * i);
    commit_products();
    await_products(sums[0]);
  }
};

// Elsewhere, each warp sums half of the columns of one group.
template <typename Element, int kWidth>
struct WarpSums {
  using T = Element;
  static constexpr bool kHopper = false;
  static constexpr int kColumns = kWidth, kRows = kGroupRows, kOwnColumns = kWidth / 2,
                       kOwnRows = kRows;
  static constexpr int kBlocks = kColumns <= 64 ? 2 : 1;
  static constexpr int kStagesBytes = (kBlocks == 2 ? 72 : 96) * 1024, kAlignment = kPanelRowBytes;
  float sums[2][kOwnColumns / 2] = {};

  template <int kProducts>
  __device__ void add(unsigned stage, int warp) {
    const int lane = lane_index();
    const unsigned rows = stage + (warp / 2 * kRows + lane % 16) * kPanelRowBytes;
    const unsigned weights =
        stage + kRowsBytes + (warp % 2 * kOwnColumns + lane / 16 * 8 + lane % 8) * kPanelRowBytes;
#pragma unroll
    for (int i = 0; i < kProducts; i++) {
      const unsigned row = rows + swizzled(lane, 2 * i + lane / 16) * kPieceBytes;
      const unsigned column = weights + swizzled(lane, 2 * i + lane / 8 % 2) * kPieceBytes;
      const uint4 a[2] = {load_matrices(row), load_matrices(row + 16 * kPanelRowBytes)};
#pragma unroll
      for (int j = 0; j < kOwnColumns / 8; j += 2) {
        const uint4 b = load_matrices(column + 8 * j * kPanelRowBytes);
#pragma unroll
        for (int m = 0; m < 2; m++) {
          warp_mma<T>(sums[m] + 4 * j, a[m], b.x, b.y);
          warp_mma<T>(sums[m] + 4 * j + 4, a[m], b.z, b.w);
        }
      }
    }
  }
};

// True float32, with the sums where tensor cores would have them.
struct ExactSums : WarpSums<float, 64> {
  template <int kProducts>
  __device__ void add(unsigned stage, int warp) {
    const int g = lane_index() / 4, t = threadIdx.x % 4;
    const unsigned rows = stage + (warp / 2 * kGroupRows + g) * kPanelRowBytes;
    const unsigned weights = stage + kRowsBytes + (warp % 2 * kOwnColumns + 2 * t) * kPanelRowBytes;
#pragma unroll 2
    for (int piece = 0; piece < 2 * kProducts; piece++) {
      Pack<float> a[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        a[i] = load_shared<Pack<float>>(rows + swizzled(g, piece) * kPieceBytes +
                                        8 * i * kPanelRowBytes);
      }
#pragma unroll
      for (int j = 0; j < kOwnColumns / 4; j++) {
        const auto b =
            load_shared<Pack<float>>(weights + swizzled(2 * t + j % 2, piece) * kPieceBytes +
                                     (j / 2 * 8 + j % 2) * kPanelRowBytes);
#pragma unroll
        for (int e = 0; e < 4; e++) {
#pragma unroll
          for (int i = 0; i < 4; i++) {
            float& sum = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
            sum = fmaf(a[i].at[e], b.at[e], sum);
          }
        }
      }
    }
  }
};

}  // namespace pcops
