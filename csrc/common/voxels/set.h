// An open-addressed hash set over the rows of an array of voxels.
//
// A slot holds a row number under as many bits of the voxel's hash as fit. The voxel itself stays
// in the array, so no coordinate is ever packed or cut short. Slots come in buckets of four, which
// one load reads: at one bucket for each row, 98% of searches end in the first.
#ifndef PCOPS_COMMON_VOXELS_SET_H
#define PCOPS_COMMON_VOXELS_SET_H

#include "common/base.h"
#include "pcops/voxels.h"

typedef struct {
  int32_t at[4];
} voxel;

PCOPS_INLINE voxel voxel_load(const int32_t* voxels, int64_t row) {
  const int32_t* from = voxels + row * 4;
#ifdef __CUDA_ARCH__
  if ((uintptr_t)voxels % sizeof(int4) == 0) {
    const int4 v = *(const int4*)from;
    return {{v.x, v.y, v.z, v.w}};
  }
#endif
  const voxel v = {{from[0], from[1], from[2], from[3]}};
  return v;
}

PCOPS_INLINE void voxel_store(int32_t* voxels, int64_t row, voxel v) {
  int32_t* to = voxels + row * 4;
#ifdef __CUDA_ARCH__
  if ((uintptr_t)voxels % sizeof(int4) == 0) {
    *(int4*)to = make_int4(v.at[0], v.at[1], v.at[2], v.at[3]);
    return;
  }
#endif
  for (int i = 0; i < 4; i++) to[i] = v.at[i];
}

PCOPS_INLINE voxel no_voxel(void) {
  const voxel v = {{-1, -1, -1, -1}};
  return v;
}

PCOPS_INLINE bool voxel_equal(voxel a, voxel b) {
  return ((a.at[0] ^ b.at[0]) | (a.at[1] ^ b.at[1]) | (a.at[2] ^ b.at[2]) | (a.at[3] ^ b.at[3])) ==
         0;
}

PCOPS_INLINE bool coordinate_valid(int64_t x) {
  return x >= -PCOPS_VOXEL_LIMIT && x < PCOPS_VOXEL_LIMIT;
}

PCOPS_INLINE bool voxel_valid(voxel v) {
  return v.at[0] >= 0 && coordinate_valid(v.at[0]) && coordinate_valid(v.at[1]) &&
         coordinate_valid(v.at[2]) && coordinate_valid(v.at[3]);
}

// How many of an array's `rows` are voxels rather than padding.
PCOPS_INLINE int64_t live_rows(const int64_t* live, int64_t rows) {
  return !live ? rows : (uint64_t)*live <= (uint64_t)rows ? *live : 0;
}

// A grid that starts at 0, or the unbounded one.
typedef struct {
  bool bounded;
  int32_t shape[3];
} voxel_grid;

static inline voxel_grid voxel_grid_of(const int32_t* shape) {
  voxel_grid grid = {shape != NULL, {0, 0, 0}};
  for (int i = 0; shape && i < 3; i++) grid.shape[i] = shape[i];
  return grid;
}

PCOPS_INLINE bool grid_holds(const voxel_grid* grid, int64_t x, int64_t y, int64_t z) {
  return !grid->bounded ||
         ((uint64_t)x < (uint64_t)grid->shape[0] && (uint64_t)y < (uint64_t)grid->shape[1] &&
          (uint64_t)z < (uint64_t)grid->shape[2]);
}

// Stores `value` unless the word holds a lower one, and tells whether it held any but -1.
PCOPS_INLINE bool keep_lowest(uint32_t* word, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicMin(word, value) != UINT32_MAX;
#else
  uint32_t held = UINT32_MAX;
  while (value < held && !__atomic_compare_exchange_n(word, &held, value, false, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return held != UINT32_MAX;
#endif
}

enum { BUCKET_SLOTS = 4 };
#define EMPTY_SLOT UINT32_MAX

typedef struct {
  const int32_t* voxels;
  uint32_t* slots;  // 16-byte aligned, and all EMPTY_SLOT at first
  uint32_t buckets;
  uint32_t row_mask;
} voxel_set;

// An empty set for `rows` voxels, still without its slots.
PCOPS_INLINE voxel_set voxel_set_for(const int32_t* voxels, int64_t rows) {
  voxel_set set = {voxels, NULL, (uint32_t)pcops_round_up(rows + 1, 4), 0};
  while ((int64_t)set.row_mask < rows - 1) set.row_mask = set.row_mask * 2 + 1;
  return set;
}

PCOPS_INLINE int64_t voxel_set_slots(const voxel_set* set) {
  return (int64_t)set->buckets * BUCKET_SLOTS;
}

// Where a search starts, and the bits above the row. The top one is 0, unlike an empty slot's.
typedef struct {
  uint32_t bucket, tag, first_slot;
} voxel_hash;

// Four voxels in a run along z share a cache line.
PCOPS_INLINE voxel_hash voxel_set_hash(const voxel_set* set, voxel v) {
  const uint32_t z = (uint32_t)v.at[3];
  uint64_t h = (uint32_t)v.at[0] * UINT64_C(0x9e3779b97f4a7c15) +
               (uint32_t)v.at[1] * UINT64_C(0xc2b2ae3d27d4eb4f) +
               (uint32_t)v.at[2] * UINT64_C(0x165667b19e3779f9) +
               (z >> 2) * UINT64_C(0xd6e8feb86659fd93);
  h = (h ^ h >> 32) * UINT64_C(0xff51afd7ed558ccd);
  const voxel_hash hash = {(uint32_t)((h >> 32) * set->buckets >> 32) ^ (z & 3),
                           ((uint32_t)h ^ z << 30) >> 1 & ~set->row_mask, (uint32_t)(h >> 32)};
  return hash;
}

#ifndef __CUDACC__
// How many rows before its insertion a row's bucket should be prefetched.
enum { VOXEL_LOOKAHEAD = 16 };

PCOPS_INLINE void voxel_set_prefetch(const voxel_set* set, voxel v) {
  const voxel_hash hash = voxel_set_hash(set, v);
  __builtin_prefetch(set->slots + (int64_t)hash.bucket * BUCKET_SLOTS, 1);
}

// Once its bucket has arrived, prefetches the row that a search for `v` will most likely compare.
PCOPS_INLINE void voxel_set_prefetch_match(const voxel_set* set, voxel v) {
  const voxel_hash hash = voxel_set_hash(set, v);
  uint32_t row = UINT32_MAX;
  for (int i = 0; i < BUCKET_SLOTS; i++) {
    const uint32_t held = set->slots[(int64_t)hash.bucket * BUCKET_SLOTS + i] ^ hash.tag;
    row = held < row ? held : row;
  }
  __builtin_prefetch(set->voxels + (row > set->row_mask ? 0 : (int64_t)row * 4));
}
#endif

PCOPS_INLINE uint32_t next_bucket(const voxel_set* set, uint32_t bucket) {
  return bucket + 1 == set->buckets ? 0 : bucket + 1;
}

// Stores `entry` if the slot is empty, and returns what it held.
PCOPS_INLINE uint32_t slot_claim(uint32_t* slot, uint32_t entry) {
#ifdef __CUDA_ARCH__
  return atomicCAS(slot, EMPTY_SLOT, entry);
#else
  uint32_t held = __atomic_load_n(slot, __ATOMIC_RELAXED);
  if (held != EMPTY_SLOT) return held;
  __atomic_compare_exchange_n(slot, &held, entry, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return held;
#endif
}

// The slots of a bucket that may be empty or carry `tag`, as bits. A GPU looks, as one load spares
// it a chain of claims. A slot once taken keeps its voxel.
PCOPS_INLINE uint32_t slots_to_try(const voxel_set* set, uint32_t bucket, uint32_t tag) {
#ifdef __CUDA_ARCH__
  const uint4 loaded = __ldcg((const uint4*)set->slots + bucket);
  const uint32_t held[BUCKET_SLOTS] = {loaded.x, loaded.y, loaded.z, loaded.w};
  uint32_t bits = 0;
  for (int i = 0; i < BUCKET_SLOTS; i++) {
    bits |= (uint32_t)(held[i] == EMPTY_SLOT || (held[i] ^ tag) <= set->row_mask) << i;
  }
  return bits;
#else
  (void)set, (void)bucket, (void)tag;
  return (1U << BUCKET_SLOTS) - 1;
#endif
}

// Adds `row`, which holds `v`, from any thread, unless an equal voxel came earlier. Returns the row
// that the set had for `v`. With `lowest`, the set ends up with the lowest row of each voxel.
PCOPS_INLINE int32_t voxel_set_insert(const voxel_set* set, voxel v, int64_t row, bool lowest) {
  const voxel_hash hash = voxel_set_hash(set, v);
  uint32_t bucket = hash.bucket, open = (1U << BUCKET_SLOTS) - 1;
  for (uint32_t tried = 0;;) {
    uint32_t* slot =
        set->slots + (int64_t)bucket * BUCKET_SLOTS + (hash.first_slot + tried) % BUCKET_SLOTS;
    const uint32_t held = slot_claim(slot, hash.tag | (uint32_t)row), other = held ^ hash.tag;
    if (held == EMPTY_SLOT) return (int32_t)row;
    if (other <= set->row_mask && voxel_equal(voxel_load(set->voxels, other), v)) {
      if (lowest && row < other) keep_lowest(slot, hash.tag | (uint32_t)row);
      return (int32_t)other;
    }
    do {
      if (++tried % BUCKET_SLOTS == 0) bucket = next_bucket(set, bucket);
      if (tried == 1 || tried % BUCKET_SLOTS == 0) open = slots_to_try(set, bucket, hash.tag);
    } while ((open >> (hash.first_slot + tried) % BUCKET_SLOTS & 1) == 0);
  }
}

// The row that holds `v`, or -1, once all insertions have ended.
PCOPS_INLINE int32_t voxel_set_find(const voxel_set* set, voxel v) {
  const voxel_hash hash = voxel_set_hash(set, v);
  for (uint32_t bucket = hash.bucket;; bucket = next_bucket(set, bucket)) {
    const uint32_t* slots = set->slots + (int64_t)bucket * BUCKET_SLOTS;
#ifdef __CUDA_ARCH__
    const uint4 loaded = *(const uint4*)slots;
    const uint32_t held[BUCKET_SLOTS] = {loaded.x, loaded.y, loaded.z, loaded.w};
#else
    const uint32_t* held = slots;
#endif
    // Tries the rows under this tag in rising order, so that no branch depends on their slots.
    for (uint32_t from = hash.tag;;) {
      uint32_t ahead = UINT32_MAX;
      for (int i = 0; i < BUCKET_SLOTS; i++) {
        ahead = held[i] - from < ahead ? held[i] - from : ahead;
      }
      const uint32_t row = from - hash.tag + ahead;
      if (row < ahead || row > set->row_mask) break;
      if (voxel_equal(voxel_load(set->voxels, row), v)) return (int32_t)row;
      from += ahead + 1;
    }
    bool full = true;
    for (int i = 0; i < BUCKET_SLOTS; i++) full &= held[i] != EMPTY_SLOT;
    if (!full) return -1;
  }
}

#endif
