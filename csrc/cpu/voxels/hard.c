// Hard voxelization: all threads find the points' cells, and one then opens voxels in order.
//
// Variants: f32 f64
#include "common/voxels/hard.h"

#include "cpu/base/parallel.h"

enum { CHUNK_POINTS = 8192 };

static const real* point_at(const pcops_hard_voxels_args* a, int64_t i) {
  return (const real*)a->data + i * a->columns;
}

// `inverse` holds each point's key until its voxel is known.
static void find_keys(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_hard_voxels_args a = *(const pcops_hard_voxels_args*)state;
  for (int64_t i = begin; i < end; i++) a.inverse[i] = hard_key(&a, point_at(&a, i));
}

pcops_status PCOPS_VARIANT(pcops_hard_voxels)(pcops_context* ctx, const pcops_hard_voxels_args* a) {
  const int64_t capacity = pcops_min(a->max_voxels, a->points), depth = a->max_points;
  const int bits = hard_table_bits(capacity);
  const uint32_t last_slot = (1U << bits) - 1;
  int32_t* table;  // each slot's voxel, or -1
  int64_t* keys;   // each voxel's
  PCOPS_TRY_ALLOCATE(ctx, table, (int64_t)1 << bits);
  PCOPS_TRY_ALLOCATE(ctx, keys, capacity);
  memset(table, 0xff, sizeof *table << bits);
  pcops_parallel(ctx, a->points, CHUNK_POINTS, find_keys, (void*)a);

  int32_t total = 0;
  for (int64_t i = 0; i < a->points; i++) {
    const int64_t key = a->inverse[i];
    if (key < 0) continue;
    uint32_t slot = hard_first_slot(key, bits);
    while (table[slot] >= 0 && keys[table[slot]] != key) slot = (slot + 1) & last_slot;
    if (table[slot] < 0 && total < capacity) {
      keys[total] = key;
      a->counts[total] = 0;
      hard_coords(a, point_at(a, i), a->coords + (int64_t)total * a->axes);
      memset(a->members + total * depth, 0xff, depth * sizeof *a->members);
      table[slot] = total++;
    }
    const int64_t voxel = a->inverse[i] = table[slot];
    if (voxel >= 0 && a->counts[voxel] < depth) {
      a->members[voxel * depth + a->counts[voxel]++] = (int32_t)i;
    }
  }
  *a->total = total;
  return PCOPS_OK;
}
