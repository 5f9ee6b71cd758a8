// One element of each torchsparse operator, on both devices.
#ifndef PCOPS_COMMON_COMPAT_TORCHSPARSE_H
#define PCOPS_COMMON_COMPAT_TORCHSPARSE_H

#include <math.h>

#include "common/base.h"
#include "pcops/compat/torchsparse.h"
#include "pcops/voxels.h"

PCOPS_INLINE int64_t torchsparse_hash_at(const pcops_torchsparse_hash_args* a, int64_t offset,
                                         int64_t i) {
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
} key_table;

PCOPS_INLINE int key_table_bits(int64_t keys) {
  int bits = 2;
  while (((int64_t)1 << bits) < 4 * keys) bits++;
  return bits;
}

PCOPS_INLINE uint64_t key_table_home(key_table table, int64_t key) {
  const uint64_t mixed = (uint64_t)key * 0x9e3779b97f4a7c15U;
  return ((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U) >> (64 - table.bits);
}

PCOPS_INLINE uint64_t key_table_next(key_table table, uint64_t slot) {
  return (slot + 1) & (((uint64_t)1 << table.bits) - 1);
}

// The slot that holds `key`, or the empty one where it belongs.
PCOPS_INLINE int32_t* key_table_probe(key_table table, const int64_t* keys, int64_t key) {
  uint64_t slot = key_table_home(table, key);
  while (table.slots[slot] >= 0 && keys[table.slots[slot]] != key)
    slot = key_table_next(table, slot);
  return table.slots + slot;
}

PCOPS_INLINE void torchsparse_find_at(const pcops_torchsparse_find_args* a, key_table table,
                                      int64_t i) {
  const int32_t found = *key_table_probe(table, a->keys, a->queries[i]);
  if (!a->values) {
    a->out[i] = found;
  } else {
    a->out[i] = found < 0 ? 0 : (int64_t)((uint64_t)a->values[found] + 1);
  }
}

PCOPS_INLINE int64_t torchsparse_bin(const pcops_torchsparse_bins_args* a, int64_t i,
                                     pcops_fault_flag fault) {
  return pcops_checked_index(pcops_max(pcops_index_at(a->idx, i), -1), a->bins, fault);
}

PCOPS_INLINE void torchsparse_inverse_counts_at(const pcops_torchsparse_bins_args* a, int64_t i,
                                                pcops_fault_flag fault) {
  const int64_t bin = torchsparse_bin(a, i, fault);
  const int32_t count = bin < 0 ? 0 : a->counts[bin];
  if (a->dtype == PCOPS_F64) {
    ((double*)a->shares)[i] = count ? 1.0 / count : 0;
  } else {
    ((float*)a->shares)[i] = count ? 1.0F / (float)count : 0;
  }
}

PCOPS_INLINE void torchsparse_weights_at(const pcops_torchsparse_weights_args* a, int64_t i) {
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
  const double scale = 1 / sum;
  for (int k = 0; k < 8; k++) {
    if (wide) {
      ((double*)a->weights)[k * a->n + i] = weights[k] * scale;
    } else {
      ((float*)a->weights)[k * a->n + i] = (float)(weights[k] * scale);
    }
  }
}

PCOPS_INLINE void torchsparse_regrid_at(const pcops_torchsparse_regrid_args* a, int64_t i,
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
PCOPS_INLINE void torchsparse_regrid_row(const pcops_torchsparse_regrid_args* a, int k,
                                         int64_t begin, int64_t end, int64_t step) {
  const int x = k % a->size[0], y = k / a->size[0] % a->size[1], z = k / a->size[0] / a->size[1];
  const int64_t first = ((x * a->size[1] + y) * a->size[2] + z) * a->n;
  for (int64_t i = begin; i < end; i += step) {
    const int64_t j = a->kept ? a->kept[i] : i;
    a->out_table[k * a->m + i] = (uint64_t)j < (uint64_t)a->n ? a->table[first + j] : -1;
  }
}

PCOPS_INLINE void torchsparse_pair_at(const pcops_torchsparse_pairs_args* a, int64_t p,
                                      pcops_fault_flag fault) {
  const int32_t offset = a->offsets[p], row = a->rows[p];
  const bool inside = offset >= 0 && offset < a->k && row >= 0 && row < a->n;
  if (!inside) pcops_report(fault, PCOPS_FAULT_INDEX);
  a->out[2 * p] = inside ? a->table[offset * a->n + row] : -1;
  a->out[2 * p + 1] = inside ? row : -1;
}

#endif
