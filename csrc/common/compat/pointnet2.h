#ifndef PCOPS_COMMON_COMPAT_POINTNET2_H
#define PCOPS_COMMON_COMPAT_POINTNET2_H

#include <math.h>

#include "common/distance.h"
#include "pcops/legacy.h"
#include "pcops/voxels.h"

// Sampling the cloud in the old order of ties, with ties to the lowest index, gives the old result.
// pcops_legacy_rank fills `by_rank` and `ranked`, and pcops_legacy_unrank turns `picks` into `out`.
typedef struct {
  pcops_legacy_sample_args call;
  int32_t* by_rank;  // (n): the point of each rank
  void* ranked;      // (batch, n, 3), with NaN for a skipped point
  int64_t* picks;    // (batch, m): the samples of `ranked`
} legacy_sampling;

// The native results from which a search's outputs are written.
typedef struct {
  pcops_legacy_ball_query_args call;
  int64_t* idx;
} legacy_balls;

typedef struct {
  pcops_legacy_knn_args call;
  void* dist2;
  int64_t* idx;
} legacy_neighbors;

// One side of a chamfer call.
typedef struct {
  pcops_cloud_pairs pairs;
  const int64_t* found;
  void* dist2;
  int32_t* idx;
} legacy_side;

typedef struct {
  legacy_side sides[2];
} legacy_matches;

// The old reduction has 2^bits threads. Each holds `each` points, and the first `extra` one more.
typedef struct {
  int bits;
  uint32_t each, extra;
} legacy_order;

enum { LEGACY_MOST_THREADS = 1024 };

PCOPS_INLINE legacy_order legacy_order_of(int64_t n, int threads) {
  int bits = 0;
  while ((2 << bits) <= pcops_min(n, threads)) bits++;
  const legacy_order order = {bits, (uint32_t)(n >> bits), (uint32_t)(n % (1 << bits))};
  return order;
}

// A number below 2^31 that sorts points as their ranks do, and the point that has it.
PCOPS_INLINE uint32_t legacy_tie_key(legacy_order order, uint32_t point) {
  uint32_t key = point >> order.bits;
  for (int bit = 0; bit < order.bits; bit++) key |= (point >> bit & 1) << (30 - bit);
  return key;
}

PCOPS_INLINE uint32_t legacy_point_of_key(legacy_order order, uint32_t key) {
  uint32_t point = key << order.bits & INT32_MAX;
  for (int bit = 0; bit < order.bits; bit++) point |= (key >> (30 - bit) & 1) << bit;
  return point;
}

// The point of a given rank. Each step halves the threads by their next lowest bit, even first.
PCOPS_INLINE int64_t legacy_point_of_rank(legacy_order order, uint32_t rank) {
  uint32_t thread = 0;
  for (int bit = 0; bit < order.bits; bit++) {
    const uint32_t longer = (order.extra + (2U << bit) - 1 - thread) >> (bit + 1);
    const uint32_t even = (order.each << (order.bits - bit - 1)) + longer;
    thread |= (uint32_t)(rank >= even) << bit;
    rank -= rank >= even ? even : 0;
  }
  return ((int64_t)rank << order.bits) + thread;
}

PCOPS_INLINE bool legacy_near_origin(double squared_norm) { return squared_norm <= 1e-3; }

// `first` is the first entry of the ball that holds slot `at`.
PCOPS_INLINE void legacy_pad_at(const legacy_balls* a, int64_t at, int64_t first) {
  const int64_t index = a->idx[at] >= 0 ? a->idx[at] : first;
  if (index >= 0 || !a->call.keep_empty) a->call.idx[at] = (int32_t)pcops_max(index, 0);
}

PCOPS_INLINE void legacy_neighbor_at(const legacy_neighbors* a, int64_t from, int64_t to) {
  const pcops_legacy_knn_args* call = &a->call;
  const int64_t index = a->idx[from];
  if (call->idx_dtype == PCOPS_I64) {
    ((int64_t*)call->idx)[to] = pcops_max(index, 0);
  } else {
    ((int32_t*)call->idx)[to] = (int32_t)pcops_max(index, 0);
  }
  if (call->pairs.dtype == PCOPS_F64) {
    const double dist2 = ((const double*)a->dist2)[from];
    ((double*)call->dist)[to] = index < 0 ? call->missing : call->root ? sqrt(dist2) : dist2;
  } else {
    const float dist2 = ((const float*)a->dist2)[from];
    ((float*)call->dist)[to] = index < 0 ? (float)call->missing : call->root ? sqrtf(dist2) : dist2;
  }
}

// A batch holds fewer than 2^31 points.
PCOPS_INLINE void legacy_match_at(const legacy_side* a, uint32_t i) {
  const pcops_cloud_pairs* pairs = &a->pairs;
  const int64_t index = a->found[i], cloud = i / (uint32_t)pairs->query.size;
  const int64_t from = (int64_t)i * 3, to = (cloud * pairs->points.size + index) * 3;
  const float none = pairs->points.size == 0 ? 0 : INFINITY;
  a->idx[i] = (int32_t)pcops_max(index, 0);
  if (pairs->dtype == PCOPS_F64) {
    const double *p = (const double*)pairs->query.data + from,
                 *q = (const double*)pairs->points.data;
    ((double*)a->dist2)[i] =
        index < 0 ? none : pcops_dist2_f64(p[0] - q[to], p[1] - q[to + 1], p[2] - q[to + 2]);
  } else {
    const float *p = (const float*)pairs->query.data + from, *q = (const float*)pairs->points.data;
    ((float*)a->dist2)[i] =
        index < 0 ? none : pcops_dist2_f32(p[0] - q[to], p[1] - q[to + 1], p[2] - q[to + 2]);
  }
}

PCOPS_INLINE int64_t legacy_hash_at(const pcops_legacy_hash_args* a, int64_t offset, int64_t i) {
  uint64_t hash = 0xcbf29ce484222325U;
  for (int column = 0; column < 4; column++) {
    uint32_t word = (uint32_t)a->coords[i * 4 + column];
    if (a->offsets && column < 3) word += (uint32_t)a->offsets[offset * 3 + column];
    hash = (hash ^ word) * 0x100000001b3U;
  }
  return (int64_t)((hash >> 60) ^ (hash << 4 >> 4));
}

// An open-addressed table of positions in `keys`, -1 where empty, and at most a quarter full.
typedef struct {
  int32_t* slots;
  int bits;
} legacy_table;

PCOPS_INLINE int legacy_table_bits(int64_t keys) {
  int bits = 2;
  while (((int64_t)1 << bits) < 4 * keys) bits++;
  return bits;
}

PCOPS_INLINE uint64_t legacy_home(legacy_table table, int64_t key) {
  const uint64_t mixed = (uint64_t)key * 0x9e3779b97f4a7c15U;
  return ((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U) >> (64 - table.bits);
}

PCOPS_INLINE uint64_t legacy_next(legacy_table table, uint64_t slot) {
  return (slot + 1) & (((uint64_t)1 << table.bits) - 1);
}

// The slot that holds `key`, or the empty one where it belongs.
PCOPS_INLINE int32_t* legacy_probe(legacy_table table, const int64_t* keys, int64_t key) {
  uint64_t slot = legacy_home(table, key);
  while (table.slots[slot] >= 0 && keys[table.slots[slot]] != key) slot = legacy_next(table, slot);
  return table.slots + slot;
}

PCOPS_INLINE void legacy_find_at(const pcops_legacy_find_args* a, legacy_table table, int64_t i) {
  const int32_t found = *legacy_probe(table, a->keys, a->queries[i]);
  if (!a->values) {
    a->out[i] = found;
  } else {
    a->out[i] = found < 0 ? 0 : (int64_t)((uint64_t)a->values[found] + 1);
  }
}

PCOPS_INLINE int64_t legacy_bin(const pcops_legacy_bins_args* a, int64_t i,
                                pcops_fault_flag fault) {
  return pcops_checked_index(pcops_max(pcops_index_at(a->idx, i), -1), a->bins, fault);
}

PCOPS_INLINE void legacy_share_at(const pcops_legacy_bins_args* a, int64_t i,
                                  pcops_fault_flag fault) {
  const int64_t bin = legacy_bin(a, i, fault);
  const int32_t count = bin < 0 ? 0 : a->counts[bin];
  if (a->dtype == PCOPS_F64) {
    ((double*)a->shares)[i] = count ? 1.0 / count : 0;
  } else {
    ((float*)a->shares)[i] = count ? 1.0F / (float)count : 0;
  }
}

PCOPS_INLINE void legacy_weigh_at(const pcops_legacy_weigh_args* a, int64_t i) {
  const bool wide = a->dtype == PCOPS_F64;
  double sides[3][2], weights[8], sum = 1e-8;
  for (int axis = 0; axis < 3; axis++) {
    const int64_t at = i * a->columns + axis;
    const double x = wide ? ((const double*)a->points)[at] : ((const float*)a->points)[at];
    sides[axis][1] = x / a->scale - floor(x / a->scale);
    sides[axis][0] = 1 - sides[axis][1];
  }
  for (int k = 0; k < 8; k++) {
    const double weight = sides[0][k >> 2] * sides[1][k >> 1 & 1] * sides[2][k & 1];
    weights[k] = pcops_index_at(a->idx, k * a->n + i) == -1 ? 0 : weight;
    sum += weights[k];
  }
  const double share = 1 / sum;
  for (int k = 0; k < 8; k++) {
    if (wide) {
      ((double*)a->weights)[k * a->n + i] = weights[k] * share;
    } else {
      ((float*)a->weights)[k * a->n + i] = (float)(weights[k] * share);
    }
  }
}

PCOPS_INLINE void legacy_regrid_at(const pcops_legacy_regrid_args* a, int64_t i,
                                   pcops_fault_flag fault) {
  const int64_t j = pcops_checked_index(a->kept ? a->kept[i] : i, a->n, fault);
  for (int axis = 0; axis < 3; axis++) {
    const int64_t x = j < 0 ? 0 : (int64_t)a->voxels[j * 4 + axis + 1] * a->stride[axis];
    if (x < -PCOPS_VOXEL_LIMIT || x >= PCOPS_VOXEL_LIMIT) {
      pcops_report(fault, PCOPS_FAULT_COORDINATE);
    }
    a->out_voxels[i * 4 + axis] = (int32_t)x;
  }
  a->out_voxels[i * 4 + 3] = j < 0 ? 0 : a->voxels[j * 4];
}

// Row k of `out_table`, for the voxels from `begin` to `end` in steps of `step`.
PCOPS_INLINE void legacy_regrid_row(const pcops_legacy_regrid_args* a, int k, int64_t begin,
                                    int64_t end, int64_t step) {
  const int x = k % a->size[0], y = k / a->size[0] % a->size[1], z = k / a->size[0] / a->size[1];
  const int64_t first = ((x * a->size[1] + y) * a->size[2] + z) * a->n;
  for (int64_t i = begin; i < end; i += step) {
    const int64_t j = a->kept ? a->kept[i] : i;
    a->out_table[k * a->m + i] = (uint64_t)j < (uint64_t)a->n ? a->table[first + j] : -1;
  }
}

PCOPS_INLINE void legacy_pair_at(const pcops_legacy_pairs_args* a, int64_t p,
                                 pcops_fault_flag fault) {
  const int32_t offset = a->offsets[p], row = a->rows[p];
  const bool inside = offset >= 0 && offset < a->k && row >= 0 && row < a->n;
  if (!inside) pcops_report(fault, PCOPS_FAULT_INDEX);
  a->out[2 * p] = inside ? a->table[offset * a->n + row] : -1;
  a->out[2 * p + 1] = inside ? row : -1;
}

#endif
