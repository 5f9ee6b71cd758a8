// Top-k selection. Keeps the k lowest (key, index) pairs of a stream: pairs under the bound are
// appended, and now and then sorted and cut back to k, which tightens the bound.
#ifndef PCOPS_CPU_NEIGHBORS_TOP_K_H
#define PCOPS_CPU_NEIGHBORS_TOP_K_H

#include "common/neighbors/search.h"
#include "cpu/base/simd.h"

// OFFER_LIMIT pairs may be offered between two calls of `prune`.
enum { OFFER_LIMIT = 32, SORTED_RUN = 48, MOST_MERGED = 8 * SORTED_RUN };

typedef struct {
  real key;
  lane_int index;
} candidate;

typedef struct {
  real* key;
  lane_int* index;
} candidate_list;

typedef struct {
  candidate_list list, spare;
  int64_t count, k;
  candidate bound;
} candidates;

PCOPS_INLINE bool precedes(candidate a, candidate b) {
  return (a.key < b.key) | ((a.key == b.key) & (a.index < b.index));
}

PCOPS_INLINE int64_t list_capacity(int64_t k) {
  return pcops_round_up(2 * k + OFFER_LIMIT + LANES, 16);
}

// The reals of storage that one selection of k needs.
PCOPS_INLINE int64_t candidates_size(int64_t k) { return 4 * list_capacity(k); }

PCOPS_INLINE candidates make_candidates(real* storage, int64_t k) {
  const int64_t size = list_capacity(k);
  return (candidates){.list = {storage, (lane_int*)(storage + size)},
                      .spare = {storage + 2 * size, (lane_int*)(storage + 3 * size)},
                      .k = k};
}

// Starts a selection among the pairs whose key is at most `limit`.
PCOPS_INLINE void restart(candidates* best, real limit) {
  best->count = 0;
  best->bound = (candidate){limit, PCOPS_NO_POINT};
}

PCOPS_INLINE candidate candidate_at(candidate_list list, int64_t i) {
  return (candidate){list.key[i], list.index[i]};
}

PCOPS_INLINE void put(candidate_list list, int64_t i, candidate c) {
  list.key[i] = c.key;
  list.index[i] = c.index;
}

// Appends the pairs that the bits of `chosen` pick out of `keys`, and of `indices` or else the
// indices from `start` on.
PCOPS_INLINE void offer(candidates* best, unsigned chosen, const real* keys, const int32_t* indices,
                        int64_t start) {
  const candidate_list list = best->list;
  int64_t count = best->count;
  for (; chosen; chosen &= chosen - 1) {
    const int i = __builtin_ctz(chosen);
    put(list, count++, (candidate){keys[i], indices ? indices[i] : (lane_int)(start + i)});
  }
  best->count = count;
}

// Counts what precedes each pair: quadratic, but vectorised and free of branches.
static inline void sort_run(candidate_list from, candidate_list to, int64_t begin, int64_t end) {
  for (int64_t block = begin; block < end; block += LANES) {
    const vreal key = vload(from.key + block);
    vint index, rank = {0};
    memcpy(&index, from.index + block, sizeof index);
    // Keys are not negative, so their bits order as they do, and a lower index wins a tie.
    for (int64_t i = begin; i < end; i++) {
      rank -= (vint)vsplat(from.key[i]) + (from.index[i] < index) < (vint)key;
    }
    for (int64_t i = block; i < pcops_min(block + LANES, end); i++) {
      put(to, begin + rank[i - block], candidate_at(from, i));
    }
  }
}

static inline void merge_runs(candidate_list from, candidate_list to, int64_t begin, int64_t middle,
                              int64_t end) {
  int64_t left = begin, right = middle, out = begin;
  while (left < middle && right < end) {
    const bool from_right = precedes(candidate_at(from, right), candidate_at(from, left));
    put(to, out++, candidate_at(from, from_right ? right : left));
    right += from_right;
    left += !from_right;
  }
  while (left < middle) put(to, out++, candidate_at(from, left++));
  while (right < end) put(to, out++, candidate_at(from, right++));
}

PCOPS_INLINE void swap_lists(candidates* best) {
  const candidate_list spent = best->list;
  best->list = best->spare;
  best->spare = spent;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the lowest byte must come first");

// A stable pass of a radix sort, on one byte of the keys' bits or of the indices.
PCOPS_INLINE void sort_by_byte(candidates* best, bool of_keys, int shift) {
  const candidate_list from = best->list, to = best->spare;
  const int64_t count = best->count;
  const uint8_t* bytes =
      (of_keys ? (const uint8_t*)from.key : (const uint8_t*)from.index) + shift / 8;
  uint32_t next[256] = {0};
  for (int64_t i = 0; i < count; i++) next[bytes[i * sizeof(real)]]++;
  for (uint32_t digit = 0, sum = 0; digit < 256; digit++) {
    const uint32_t size = next[digit];
    next[digit] = sum;
    sum += size;
  }
  for (int64_t i = 0; i < count; i++)
    put(to, next[bytes[i * sizeof(real)]]++, candidate_at(from, i));
  swap_lists(best);
}

// Passes over the bytes in which no two pairs differ.
static __attribute__((noinline, unused)) void radix_sort_list(candidates* best) {
  lane_int first_key, keys_differ = 0, indices_differ = 0;
  memcpy(&first_key, best->list.key, sizeof first_key);
  for (int64_t i = 0; i < best->count; i++) {
    lane_int key;
    memcpy(&key, best->list.key + i, sizeof key);
    keys_differ |= key ^ first_key;
    indices_differ |= best->list.index[i] ^ best->list.index[0];
  }
  for (int shift = 0; shift < 32; shift += 8) {
    if (indices_differ >> shift & 255) sort_by_byte(best, false, shift);
  }
  for (int shift = 0; shift < 8 * (int)sizeof(real); shift += 8) {
    if (keys_differ >> shift & 255) sort_by_byte(best, true, shift);
  }
}

static inline void merge_sort_list(candidates* best) {
  const int64_t count = best->count;
  for (int64_t i = 0; i < count; i += SORTED_RUN) {
    sort_run(best->list, best->spare, i, pcops_min(i + SORTED_RUN, count));
  }
  swap_lists(best);
  for (int64_t run = SORTED_RUN; run < count; run *= 2) {
    for (int64_t i = 0; i < count; i += 2 * run) {
      merge_runs(best->list, best->spare, i, pcops_min(i + run, count),
                 pcops_min(i + 2 * run, count));
    }
    swap_lists(best);
  }
}

// Leaves the list sorted and no longer than k.
static inline void settle(candidates* best) {
  if (best->count > MOST_MERGED) {
    radix_sort_list(best);
  } else {
    merge_sort_list(best);
  }
  if (best->count < best->k) return;
  best->count = best->k;
  best->bound = candidate_at(best->list, best->k - 1);
}

PCOPS_INLINE void prune(candidates* best) {
  if (best->count >= 2 * best->k) settle(best);
}

// Writes a settled list as one row of a result, with indices that count from `first`. The distances
// may be left out.
static inline void write_neighbors(const candidates* best, const pcops_knn_args* args, int64_t row,
                                   int64_t first) {
  const int64_t count = best->count, k = args->k;
  int64_t* idx = args->idx + row * k;
  for (int64_t i = 0; i < count; i++) idx[i] = first + best->list.index[i];
  for (int64_t i = count; i < k; i++) idx[i] = -1;
  if (!args->dist2) return;
  real* distances = (real*)args->dist2 + row * k;
  for (int64_t i = 0; i < count; i++) distances[i] = best->list.key[i];
  for (int64_t i = count; i < k; i++) distances[i] = INFINITY;
}

#endif
