// torchsparse's operators, as grid-stride loops over their shared formulas.
#include "common/compat/torchsparse.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;

__global__ void hash_voxels(const pcops_torchsparse_hash_args a) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) {
    for (int64_t offset = 0; offset < a.k; offset++) {
      a.out[offset * a.n + i] = torchsparse_hash_at(&a, offset, i);
    }
  }
}

// A slot's key never changes once it is claimed: only its position falls, to the key's first.
__global__ void insert_keys(const pcops_torchsparse_find_args a, const key_table table) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) {
    const int64_t key = a.keys[i];
    for (uint64_t slot = key_table_home(table, key);; slot = key_table_next(table, slot)) {
      const int32_t held = atomicCAS(table.slots + slot, -1, static_cast<int32_t>(i));
      if (held < 0) break;
      if (a.keys[held] == key) {
        atomicMin(table.slots + slot, static_cast<int32_t>(i));
        break;
      }
    }
  }
}

__global__ void find_queries(const pcops_torchsparse_find_args a, const key_table table) {
  for (int64_t i = thread_index(); i < a.m; i += thread_count()) torchsparse_find_at(&a, table, i);
}

__global__ void count_points(const pcops_torchsparse_bins_args a, const pcops_fault_flag fault) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) {
    const int64_t bin = torchsparse_bin(&a, i, fault);
    if (bin >= 0) atomicAdd(a.counts + bin, 1);
  }
}

__global__ void invert_counts(const pcops_torchsparse_bins_args a, const pcops_fault_flag fault) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count())
    torchsparse_inverse_counts_at(&a, i, fault);
}

__global__ void weigh_points(const pcops_torchsparse_weights_args a) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) torchsparse_weights_at(&a, i);
}

// A row of blocks for the voxels, then one for each row of the table.
__global__ void regrid_voxels(const pcops_torchsparse_regrid_args a, const pcops_fault_flag fault) {
  if (blockIdx.y > 0)
    return torchsparse_regrid_row(&a, blockIdx.y - 1, thread_index(), a.m, thread_count());
  for (int64_t i = thread_index(); i < a.m; i += thread_count())
    torchsparse_regrid_at(&a, i, fault);
}

__global__ void list_pairs(const pcops_torchsparse_pairs_args a, const pcops_fault_flag fault) {
  for (int64_t p = thread_index(); p < a.pairs; p += thread_count())
    torchsparse_pair_at(&a, p, fault);
}

}  // namespace

extern "C" pcops_status pcops_torchsparse_hash_cuda(pcops_context* ctx,
                                                    const pcops_torchsparse_hash_args* a) {
  return launch(ctx, hash_voxels, over(a->n), *a);
}

extern "C" pcops_status pcops_torchsparse_find_cuda(pcops_context* ctx,
                                                    const pcops_torchsparse_find_args* a) {
  key_table table = {nullptr, key_table_bits(a->n)};
  PCOPS_TRY_ALLOCATE(ctx, table.slots, int64_t{1} << table.bits);
  PCOPS_TRY(fill_bytes(ctx, table.slots, 0xff, sizeof(int32_t) << table.bits));
  PCOPS_TRY(launch(ctx, insert_keys, over(a->n), *a, table));
  return launch(ctx, find_queries, over(a->m), *a, table);
}

extern "C" pcops_status pcops_torchsparse_count_cuda(pcops_context* ctx,
                                                     const pcops_torchsparse_bins_args* a) {
  if (a->bins > 0) PCOPS_TRY(fill_bytes(ctx, a->counts, 0, a->bins * sizeof(int32_t)));
  return launch(ctx, count_points, over(a->n), *a, ctx->fault);
}

extern "C" pcops_status pcops_torchsparse_inverse_counts_cuda(
    pcops_context* ctx, const pcops_torchsparse_bins_args* a) {
  return launch(ctx, invert_counts, over(a->n), *a, ctx->fault);
}

extern "C" pcops_status pcops_torchsparse_weights_cuda(pcops_context* ctx,
                                                       const pcops_torchsparse_weights_args* a) {
  return launch(ctx, weigh_points, over(a->n), *a);
}

extern "C" pcops_status pcops_torchsparse_regrid_cuda(pcops_context* ctx,
                                                      const pcops_torchsparse_regrid_args* a) {
  const unsigned offsets = a->out_table ? a->size[0] * a->size[1] * a->size[2] : 0;
  const dim3 grid(blocks_for(a->m, 2 * kThreads), 1 + offsets);
  return launch(ctx, regrid_voxels, {grid, kThreads}, *a, ctx->fault);
}

extern "C" pcops_status pcops_torchsparse_pairs_cuda(pcops_context* ctx,
                                                     const pcops_torchsparse_pairs_args* a) {
  return launch(ctx, list_pairs, over(a->pairs), *a, ctx->fault);
}

}  // namespace pcops
