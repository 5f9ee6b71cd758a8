// float32 products on bfloat16 tensor cores.
//
// A float's 24 bits are cut into three bfloat16 parts, x = x0 + x1 + x2, each at most 2^-7 of the
// one before. Of the nine products of two such floats, the six with i + j <= 2 are summed; the rest
// come to a fraction of a rounding error. Tensor cores truncate their sums, so each 32 channels
// start from zero, and are then added up with rounding.
//
// A value that is not finite goes whole into the last part, and its other parts are 1 with its
// sign. The last part meets only the other factor's first, which has that factor's sign and is zero
// only if it is. Bits below 2^-133 are lost.
#pragma once

#include "cuda/base/runtime.cuh"

namespace pcops {

constexpr int kParts = 3;
constexpr int kPartBytes = 64;  // of 32 channels

// Each part is the upper half of a word. Features are truncated, which is quicker. Weights are
// rounded, so that the products that are left out have no common sign.
template <bool kRounded>
__device__ inline void split(float x, unsigned (&parts)[kParts]) {
  const unsigned upper = fabsf(x) < INFINITY ? 0xffff0000U : 0xbf800000U;
  const unsigned half = kRounded && fabsf(x) < 0x1p127F ? 0x8000 : 0;
#pragma unroll
  for (int i = 0; i < kParts - 1; i++) {
    parts[i] = (__float_as_uint(x) + half) & upper;
    x -= __uint_as_float(parts[i]);
  }
  parts[kParts - 1] = __float_as_uint(x);
}

// The parts of two floats, side by side.
template <bool kRounded>
__device__ inline void split_pair(float low, float high, unsigned (&pairs)[kParts]) {
  unsigned lows[kParts], highs[kParts];
  split<kRounded>(low, lows);
  split<kRounded>(high, highs);
#pragma unroll
  for (int i = 0; i < kParts; i++) pairs[i] = __byte_perm(lows[i], highs[i], 0x7632);
}

// Makes the operands of 16 channels from two TF32 operands of 8. Within each 8, a thread holds
// channels t and t + 4, which the tensor cores now take for 2 t and 2 t + 1.
__device__ inline void split_rows(uint4 first, uint4 second, uint4 (&parts)[kParts]) {
  unsigned pairs[4][kParts];
  const uint2 bits[] = {
      {first.x, first.z}, {first.y, first.w}, {second.x, second.z}, {second.y, second.w}};
#pragma unroll
  for (int i = 0; i < 4; i++)
    split_pair<false>(__uint_as_float(bits[i].x), __uint_as_float(bits[i].y), pairs[i]);
#pragma unroll
  for (int i = 0; i < kParts; i++) parts[i] = {pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]};
}

// Writes 8 channels of a column's weights in that order, as `piece` of the four in 32 channels.
// `group` has the three parts of 8 columns, one after the other, in wgmma's 64-byte swizzle.
__device__ inline void store_split_weights(const float (&channels)[8], int column, int piece,
                                           uint4* group) {
  unsigned pairs[4][kParts];
#pragma unroll
  for (int t = 0; t < 4; t++) split_pair<true>(channels[t], channels[t + 4], pairs[t]);
#pragma unroll
  for (int i = 0; i < kParts; i++) {
    group[(i * 8 + column) * 4 + (piece ^ column / 2)] = {pairs[0][i], pairs[1][i], pairs[2][i],
                                                          pairs[3][i]};
  }
}

}  // namespace pcops
