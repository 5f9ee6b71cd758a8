// Variants: any
#include "common/compat/pointnet2.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK = 1 << 14 };

// Each body copies its arguments, so that its stores cannot alias them.

static void pad_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const legacy_balls a = *(const legacy_balls*)state;
  for (int64_t row = begin * a.call.k; row < end * a.call.k; row += a.call.k) {
    const int64_t first = a.idx[row];
    for (int64_t j = 0; j < a.call.k; j++) legacy_pad_at(&a, row + j, first);
  }
}

pcops_status PCOPS_VARIANT(pcops_legacy_pad)(pcops_context* ctx, const legacy_balls* a) {
  const int64_t rows = a->call.pairs.batch * a->call.pairs.query.size;
  pcops_parallel(ctx, rows, CHUNK / a->call.k, pad_rows, (void*)a);
  return PCOPS_OK;
}

static void finish_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const legacy_neighbors a = *(const legacy_neighbors*)state;
  const int64_t m = a.call.pairs.query.size, k = a.call.k;
  if (!a.call.transposed) {
    for (int64_t at = begin * k; at < end * k; at++) legacy_neighbor_at(&a, at, at);
    return;
  }
  // A few rows at a time, so that each line of the output is written whole.
  for (int64_t row = begin; row < end;) {
    const int64_t column = row % m, rows = pcops_min(pcops_min(end - row, m - column), 32);
    for (int64_t j = 0; j < k; j++) {
      const int64_t to = (row - column) * k + j * m + column;
      for (int64_t i = 0; i < rows; i++) legacy_neighbor_at(&a, (row + i) * k + j, to + i);
    }
    row += rows;
  }
}

pcops_status PCOPS_VARIANT(pcops_legacy_finish)(pcops_context* ctx, const legacy_neighbors* a) {
  const int64_t rows = a->call.pairs.batch * a->call.pairs.query.size;
  pcops_parallel(ctx, rows, CHUNK / a->call.k, finish_rows, (void*)a);
  return PCOPS_OK;
}

static void match_points(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const legacy_side a = *(const legacy_side*)state;
  for (int64_t i = begin; i < end; i++) legacy_match_at(&a, (uint32_t)i);
}

pcops_status PCOPS_VARIANT(pcops_legacy_match)(pcops_context* ctx, const legacy_matches* a) {
  for (const legacy_side* side = a->sides; side < a->sides + 2; side++) {
    pcops_parallel(ctx, side->pairs.batch * side->pairs.query.size, CHUNK, match_points,
                   (void*)side);
  }
  return PCOPS_OK;
}

static void hash_voxels(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_legacy_hash_args a = *(const pcops_legacy_hash_args*)state;
  for (int64_t offset = 0; offset < a.k; offset++) {
    for (int64_t i = begin; i < end; i++) a.out[offset * a.n + i] = legacy_hash_at(&a, offset, i);
  }
}

pcops_status PCOPS_VARIANT(pcops_legacy_hash)(pcops_context* ctx, const pcops_legacy_hash_args* a) {
  pcops_parallel(ctx, a->n, CHUNK / a->k, hash_voxels, (void*)a);
  return PCOPS_OK;
}

typedef struct {
  pcops_legacy_find_args args;
  legacy_table table;
} search;

static void find_queries(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const search local = *(const search*)state;
  for (int64_t i = begin; i < end; i++) legacy_find_at(&local.args, local.table, i);
}

pcops_status PCOPS_VARIANT(pcops_legacy_find)(pcops_context* ctx, const pcops_legacy_find_args* a) {
  search work = {*a, {NULL, legacy_table_bits(a->n)}};
  PCOPS_SCRATCH(ctx, work.table.slots, (int64_t)1 << work.table.bits);
  memset(work.table.slots, 0xff, sizeof(int32_t) << work.table.bits);
  // Backwards, so that a repeated key ends up with its first position.
  for (int64_t i = a->n - 1; i >= 0; i--) {
    *legacy_probe(work.table, a->keys, a->keys[i]) = (int32_t)i;
  }
  pcops_parallel(ctx, a->m, CHUNK / 4, find_queries, &work);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_legacy_count)(pcops_context* ctx,
                                               const pcops_legacy_bins_args* a) {
  for (int64_t bin = 0; bin < a->bins; bin++) a->counts[bin] = 0;
  for (int64_t i = 0; i < a->n; i++) {
    const int64_t bin = legacy_bin(a, i, ctx->fault);
    if (bin >= 0) a->counts[bin]++;
  }
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_legacy_share)(pcops_context* ctx,
                                               const pcops_legacy_bins_args* a) {
  for (int64_t i = 0; i < a->n; i++) legacy_share_at(a, i, ctx->fault);
  return PCOPS_OK;
}

static void weigh_points(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_legacy_weigh_args a = *(const pcops_legacy_weigh_args*)state;
  for (int64_t i = begin; i < end; i++) legacy_weigh_at(&a, i);
}

pcops_status PCOPS_VARIANT(pcops_legacy_weigh)(pcops_context* ctx,
                                               const pcops_legacy_weigh_args* a) {
  pcops_parallel(ctx, a->n, CHUNK / 8, weigh_points, (void*)a);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_legacy_regrid)(pcops_context* ctx,
                                                const pcops_legacy_regrid_args* args) {
  const pcops_legacy_regrid_args a = *args;
  for (int64_t i = 0; i < a.m; i++) legacy_regrid_at(&a, i, ctx->fault);
  const int offsets = a.out_table ? a.size[0] * a.size[1] * a.size[2] : 0;
  for (int k = 0; k < offsets; k++) legacy_regrid_row(&a, k, 0, a.m, 1);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_legacy_pairs)(pcops_context* ctx,
                                               const pcops_legacy_pairs_args* a) {
  for (int64_t p = 0; p < a->pairs; p++) legacy_pair_at(a, p, ctx->fault);
  return PCOPS_OK;
}
