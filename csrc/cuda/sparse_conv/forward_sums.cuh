// The implicit GEMM's inner loop: the ways for eight warps to sum a tile. Each adds one stage at
// a time: a panel of gathered rows, and after it a panel with a row of weights for each output
// column.
//
// - kColumns is the tile's width, and kRows rows are multiplied or skipped together.
// - One warp sums kOwnRows rows by kOwnColumns columns.
// - A column's weights take kWeightBytes of a stage, and kGatherWarps warps fill the stages.
// - kBlocks blocks share a multiprocessor, each with at most kStagesBytes of stages.
// - add<kProducts> takes the first 32 kProducts bytes of each row of the panels.
#pragma once

#include "cuda/sparse_conv/forward.cuh"
#include "cuda/sparse_conv/ptx/wgmma.cuh"
#include "cuda/sparse_conv/split.cuh"

namespace pcops {

constexpr int kMultiplierWarps = 8;
constexpr int kPanelPieces = kPanelRowBytes / kPieceBytes, kRowsBytes = kTileRows * kPanelRowBytes;

// Two adjacent pieces, from 2 `pair` on, of a warp's 16 rows, as warp_mma takes them.
__device__ inline uint4 load_own_rows(unsigned stage, int warp, int pair) {
  const int lane = lane_index();
  return load_matrices(stage + (16 * warp + lane % 16) * kPanelRowBytes +
                       swizzled(lane, 2 * pair + lane / 16) * kPieceBytes);
}

// On Hopper, each of two warpgroups sums half of the rows. It waits for each stage's products,
// while the other one keeps the tensor cores busy. TF32 rows pass through registers, to be rounded.
template <typename Element, int kWidth>
struct WarpgroupSums {
  using T = Element;
  static constexpr bool kHopper = true;
  static constexpr int kColumns = kWidth, kRows = 64, kOwnColumns = kWidth, kOwnRows = 16;
  // A thirteenth warp would leave too few registers for the widest tiles.
  static constexpr int kGatherWarps = kColumns > (sizeof(T) == 2 ? 192 : 128) ? 2 : 4;
  static constexpr int kBlocks = kColumns <= 64 ? 2 : 1, kWeightBytes = kPanelRowBytes;
  static constexpr int kStagesBytes = 200 * 1024 / kBlocks, kAlignment = kPanelAlignment;
  float sums[1][kColumns / 2] = {};

  template <int kProducts>
  __device__ void add(unsigned stage, int warp) {
    const unsigned weights = describe_operand(stage) + kRowsBytes / 16;
    if constexpr (sizeof(T) == 2) {
      const unsigned rows = describe_operand(stage) + warp / 4 * kRows * kPanelRowBytes / 16;
      fence_async_proxy();
      begin_products();
#pragma unroll
      for (int i = 0; i < kProducts; i++)
        warpgroup_mma<T, false>(sums[0], rows + 2 * i, weights + 2 * i);
      commit_products();
      await_products(sums[0]);
    } else {
      constexpr int kBatch =
          kColumns == 64 || kColumns == 256 ? 2 : kProducts;  // as registers allow
#pragma unroll
      for (int first = 0; first < kProducts; first += kBatch) {
        uint4 rows[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; i++)
          rows[i] = as_operand<T>(load_own_rows(stage, warp, first + i));
#pragma unroll
        for (uint4& operand : rows) settle(operand);
        begin_products();
#pragma unroll
        for (int i = 0; i < kBatch; i++)
          warpgroup_mma<T>(sums[0], rows[i], weights + 2 * (first + i));
        commit_products();
        await_products(sums[0]);
      }
    }
  }
};

// True float32 on Hopper's tensor cores: see split.cuh.
template <typename, int kWidth>
struct SplitSums : WarpgroupSums<float, kWidth> {
  static constexpr int kGatherWarps = 2, kBlocks = kWidth == 32 ? 2 : 1;
  static constexpr int kWeightBytes = kParts * kPartBytes, kStagesBytes = 200 * 1024 / kBlocks;

  template <int kProducts>
  __device__ void add(unsigned stage, int warp) {
    constexpr int kSteps = kProducts / 2;
    uint4 rows[kSteps][kParts];
#pragma unroll
    for (int i = 0; i < kSteps; i++)
      split_rows(load_own_rows(stage, warp, 2 * i), load_own_rows(stage, warp, 2 * i + 1), rows[i]);
#pragma unroll
    for (int i = 0; i < kSteps * kParts; i++) settle(rows[i / kParts][i % kParts]);
    const unsigned weights = describe_operand(stage) + kRowsBytes / 16;
    float products[kWidth / 2];
    begin_products();
    // The smallest products come first, so that truncation meets a full-sized sum only at the end.
#pragma unroll
    for (int order = kParts - 1; order >= 0; order--) {
#pragma unroll
      for (int n = 0; n < (order + 1) * kSteps; n++) {
        const int part = n / kSteps, i = n % kSteps;
        warpgroup_mma<__nv_bfloat16>(products, rows[i][order - part],
                                     weights + part * 8 * kPartBytes / 16 + 2 * i,
                                     order < kParts - 1 || n > 0);
      }
    }
    commit_products();
    await_products(products);
#pragma unroll
    for (int i = 0; i < kWidth / 2; i++) this->sums[0][i] += products[i];
  }
};

// Elsewhere, each warp sums half of the columns of one group.
template <typename Element, int kWidth>
struct WarpSums {
  using T = Element;
  static constexpr bool kHopper = false;
  static constexpr int kColumns = kWidth, kRows = kGroupRows, kOwnColumns = kWidth / 2,
                       kOwnRows = kRows;
  static constexpr int kGatherWarps = 4, kBlocks = kColumns <= 64 ? 2 : 1,
                       kWeightBytes = kPanelRowBytes;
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
      const uint4 a[2] = {as_operand<T>(load_matrices(row)),
                          as_operand<T>(load_matrices(row + 16 * kPanelRowBytes))};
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
