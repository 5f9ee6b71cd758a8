// Hard voxelization: all threads find the points' cells, and one then opens voxels in order.
//
// Variants: f32 f64
#include "common/voxels/hard.h"

#include "cpu/base/parallel.h"

enum { CHUNK_POINTS = 8192, PREFETCH_POINTS = 16 };

static const real* point_at(const pcops_hard_voxels_args* a, int64_t i) {
  return (const real*)a->data + i * a->columns;
}

// `inverse` holds each point's key until its voxel is known.
static void find_keys(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_hard_voxels_args a = *(const pcops_hard_voxels_args*)state;
  for (int64_t i = begin; i < end; i++) a.inverse[i] = hard_key(&a, point_at(&a, i));
}

pcops_status PCOPS_VARIANT(pcops_hard_voxels)(pcops_context* ctx,
                                              const pcops_hard_voxels_args* args) {
  const pcops_hard_voxels_args a = *args;
  const int64_t capacity = pcops_min(a.max_voxels, a.points), depth = a.max_points;
  // At most a quarter full, since each collision is a mispredicted branch.
  const int bits = (int)pcops_min(hard_table_bits(capacity) + 1, 31);
  const uint32_t last_slot = (1U << bits) - 1;
  int32_t* table;  // each slot's voxel, or -1
  int64_t* keys;   // each voxel's
  PCOPS_TRY_ALLOCATE(ctx, table, (int64_t)1 << bits);
  PCOPS_TRY_ALLOCATE(ctx, keys, capacity);
  memset(table, 0xff, sizeof *table << bits);
  pcops_parallel(ctx, a.points, CHUNK_POINTS, find_keys, (void*)args);

  int64_t total = 0, cleared = 0;
  for (int64_t i = 0; i < a.points; i++) {
    const int64_t key = a.inverse[i];
    if (key < 0) continue;
    __builtin_prefetch(
        table + hard_first_slot(a.inverse[pcops_min(i + PREFETCH_POINTS, a.points - 1)], bits));
    uint32_t slot = hard_first_slot(key, bits);
    while (table[slot] >= 0 && keys[table[slot]] != key) slot = (slot + 1) & last_slot;
    if (table[slot] < 0 && total < capacity) {
      if (total == cleared) {  // many rows at a time, but not those that may never be used
        cleared = pcops_min(total + 1 + CHUNK_POINTS / depth, capacity);
        memset(a.members + total * depth, 0xff, (cleared - total) * depth * sizeof *a.members);
      }
      keys[total] = key;
      a.counts[total] = 0;
      table[slot] = (int32_t)total++;
    }
    const int64_t voxel = a.inverse[i] = table[slot];
    if (voxel >= 0 && a.counts[voxel] < depth) {
      a.members[voxel * depth + a.counts[voxel]++] = (int32_t)i;
    }
  }
  for (int64_t voxel = 0; voxel < total; voxel++) {
    hard_coords(&a, point_at(&a, a.members[voxel * depth]), a.coords + voxel * a.axes);
  }
  *a.total = (int32_t)total;
  return PCOPS_OK;
}
