// Variants: any
#include "common/legacy.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

enum { CHUNK = 1 << 14 };

// Each body copies its arguments, so that its stores cannot alias them.

static void pad_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_legacy_pad_args a = *(const pcops_legacy_pad_args*)state;
  for (int64_t row = begin * a.k; row < end * a.k; row += a.k) {
    const int64_t first = a.in[row];
    for (int64_t j = 0; j < a.k; j++) legacy_pad_at(&a, row + j, first);
  }
}

pcops_status PCOPS_VARIANT(pcops_legacy_pad)(pcops_context* ctx, const pcops_legacy_pad_args* a) {
  pcops_parallel(ctx, a->rows, CHUNK / a->k, pad_rows, (void*)a);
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

pcops_status PCOPS_VARIANT(pcops_legacy_pairs)(pcops_context* ctx,
                                               const pcops_legacy_pairs_args* a) {
  for (int64_t p = 0; p < a->pairs; p++) legacy_pair_at(a, p, ctx->fault);
  return PCOPS_OK;
}
