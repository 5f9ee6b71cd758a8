// torchsparse's operators, as loops over their shared formulas.
//
// Variants: any
#include "common/compat/torchsparse.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK = 1 << 14 };

// Each body copies its arguments, so that its stores cannot alias them.

static void hash_voxels(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_torchsparse_hash_args a = *(const pcops_torchsparse_hash_args*)state;
  for (int64_t offset = 0; offset < a.k; offset++) {
    for (int64_t i = begin; i < end; i++)
      a.out[offset * a.n + i] = torchsparse_hash_at(&a, offset, i);
  }
}

pcops_status PCOPS_VARIANT(pcops_torchsparse_hash)(pcops_context* ctx,
                                                   const pcops_torchsparse_hash_args* a) {
  pcops_parallel(ctx, a->n, CHUNK / a->k, hash_voxels, (void*)a);
  return PCOPS_OK;
}

typedef struct {
  pcops_torchsparse_find_args args;
  key_table table;
} search;

static void find_queries(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const search local = *(const search*)state;
  for (int64_t i = begin; i < end; i++) torchsparse_find_at(&local.args, local.table, i);
}

pcops_status PCOPS_VARIANT(pcops_torchsparse_find)(pcops_context* ctx,
                                                   const pcops_torchsparse_find_args* a) {
  search work = {*a, {NULL, key_table_bits(a->n)}};
  PCOPS_TRY_ALLOCATE(ctx, work.table.slots, (int64_t)1 << work.table.bits);
  memset(work.table.slots, 0xff, sizeof(int32_t) << work.table.bits);
  // Backwards, so that a repeated key ends up with its first position.
  for (int64_t i = a->n - 1; i >= 0; i--) {
    *key_table_probe(work.table, a->keys, a->keys[i]) = (int32_t)i;
  }
  pcops_parallel(ctx, a->m, CHUNK / 4, find_queries, &work);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_torchsparse_count)(pcops_context* ctx,
                                                    const pcops_torchsparse_bins_args* a) {
  for (int64_t bin = 0; bin < a->bins; bin++) a->counts[bin] = 0;
  for (int64_t i = 0; i < a->n; i++) {
    const int64_t bin = torchsparse_bin(a, i, ctx->fault);
    if (bin >= 0) a->counts[bin]++;
  }
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_torchsparse_inverse_counts)(pcops_context* ctx,
                                                             const pcops_torchsparse_bins_args* a) {
  for (int64_t i = 0; i < a->n; i++) torchsparse_inverse_counts_at(a, i, ctx->fault);
  return PCOPS_OK;
}

static void weigh_points(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_torchsparse_weights_args a = *(const pcops_torchsparse_weights_args*)state;
  for (int64_t i = begin; i < end; i++) torchsparse_weights_at(&a, i);
}

pcops_status PCOPS_VARIANT(pcops_torchsparse_weights)(pcops_context* ctx,
                                                      const pcops_torchsparse_weights_args* a) {
  pcops_parallel(ctx, a->n, CHUNK / 8, weigh_points, (void*)a);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_torchsparse_regrid)(pcops_context* ctx,
                                                     const pcops_torchsparse_regrid_args* args) {
  const pcops_torchsparse_regrid_args a = *args;
  for (int64_t i = 0; i < a.m; i++) torchsparse_regrid_at(&a, i, ctx->fault);
  const int offsets = a.out_table ? a.size[0] * a.size[1] * a.size[2] : 0;
  for (int k = 0; k < offsets; k++) torchsparse_regrid_row(&a, k, 0, a.m, 1);
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_torchsparse_pairs)(pcops_context* ctx,
                                                    const pcops_torchsparse_pairs_args* a) {
  for (int64_t p = 0; p < a->pairs; p++) torchsparse_pair_at(a, p, ctx->fault);
  return PCOPS_OK;
}
