// A blocked Bloom filter that tells which voxels of a box may exist. Most neighbours do not, and so
// need no look-up in the hash set.
//
// Space is cut into bricks of 4 x 4 x 4 voxels, a dilation apart. Each is hashed to a word, in
// which its voxels clear bit 16 x + 4 y + z. A box of that size, anywhere, is cut from up to eight
// words.
#ifndef PCOPS_COMMON_VOXELS_FILTER_H
#define PCOPS_COMMON_VOXELS_FILTER_H

#include "common/voxels/set.h"

// Two by two bricks across x and y share a group of words, and so a memory transaction.
enum { BRICK_SIDE = 4, BRICK_VOXELS = 64, GROUP_WORDS = 4 };

typedef struct {
  uint64_t* words;  // with every bit set at first
  uint32_t groups;
  int32_t dilation[3];
} voxel_filter;

// A place in steps of the dilation, and a hash of the batch and of what those steps leave over.
typedef struct {
  uint32_t at[3], seed;
} filter_place;

PCOPS_INLINE filter_place filter_place_of(const voxel_filter* filter, voxel v) {
  filter_place place = {{0, 0, 0}, (uint32_t)v.at[0] * 0x27d4eb2fU};
  for (int i = 0; i < 3; i++) {
    const uint32_t x = (uint32_t)v.at[i + 1] + (1U << 31), step = (uint32_t)filter->dilation[i];
    place.at[i] = x;
    if (step == 1) continue;
    place.at[i] = x / step;
    place.seed = (place.seed + x % step) * 0x2545f491U;
  }
  return place;
}

// The word of the brick that lies (i, j, k) bricks past that of `place`.
PCOPS_INLINE uint64_t* filter_word(const voxel_filter* filter, filter_place place, int i, int j,
                                   int k) {
  const uint32_t x = place.at[0] / BRICK_SIDE + i, y = place.at[1] / BRICK_SIDE + j;
  const uint32_t z = place.at[2] / BRICK_SIDE + k;
  uint32_t h = place.seed + x / 2 * 0x85ebca6bU + y / 2 * 0xc2b2ae35U + z * 0x165667b1U;
  h = (h ^ h >> 16) * 0x9e3779b1U;
  const uint32_t group = (uint32_t)((uint64_t)h * filter->groups >> 32);
  return filter->words + (group * GROUP_WORDS + x % 2 * 2 + y % 2);
}

// From any thread.
PCOPS_INLINE void filter_add(const voxel_filter* filter, voxel v) {
  const filter_place place = filter_place_of(filter, v);
  const uint32_t bit = place.at[0] % 4 * 16 + place.at[1] % 4 * 4 + place.at[2] % 4;
  uint64_t* word = filter_word(filter, place, 0, 0, 0);
#ifdef __CUDA_ARCH__
  atomicAnd((uint32_t*)word + bit / 32, ~(1U << bit % 32));
#else
  __atomic_fetch_and(word, ~(UINT64_C(1) << bit), __ATOMIC_RELAXED);
#endif
}

// The brick that starts `skipped` voxels into `low` on one axis, and ends in `high`. A step on that
// axis is `step` bits, and `lines` has the first bit of each run of four steps.
PCOPS_INLINE uint64_t bricks_joined(uint64_t low, uint64_t high, uint32_t skipped, uint32_t step,
                                    uint64_t lines) {
  const uint32_t kept = (BRICK_SIDE - skipped) * step;
  const uint64_t from_low = (lines << (kept - 1) << 1) - lines;
  return (low >> skipped * step & from_low) | (high << (kept - 1) << 1 & ~from_low);
}

// A set bit for each voxel that may exist, of the box that starts at `corner`. Bits beyond `extent`
// mean nothing.
PCOPS_INLINE uint64_t filter_box(const voxel_filter* filter, voxel corner,
                                 const int32_t extent[3]) {
  const filter_place place = filter_place_of(filter, corner);
  uint32_t skipped[3];
  int last[3];
  for (int i = 0; i < 3; i++) {
    skipped[i] = place.at[i] % BRICK_SIDE;
    last[i] = skipped[i] + extent[i] > BRICK_SIDE;
  }
  uint64_t words[8];
  for (int n = 0; n < 8; n++) {
    const int i = n >> 2, j = n >> 1 & 1, k = n & 1;
#ifdef __CUDA_ARCH__
    const bool needed = i <= last[0] && j <= last[1] && k <= last[2];
    words[n] = needed ? __ldg(filter_word(filter, place, i, j, k)) : 0;
#else
    words[n] = *filter_word(filter, place, i & last[0], j & last[1], k & last[2]);
#endif
  }
  for (int n = 0; n < 4; n++) words[n] = bricks_joined(words[n], words[n + 4], skipped[0], 16, 1);
  for (int n = 0; n < 2; n++) {
    words[n] = bricks_joined(words[n], words[n + 2], skipped[1], 4, UINT64_C(0x0001000100010001));
  }
  return ~bricks_joined(words[0], words[1], skipped[2], 1, UINT64_C(0x1111111111111111));
}

#endif
