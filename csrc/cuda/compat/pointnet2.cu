#include "common/compat/pointnet2.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kCloudThreads = 1024;

__device__ float norm2(float x, float y, float z) { return pcops_dist2_f32(x, y, z); }
__device__ double norm2(double x, double y, double z) { return pcops_dist2_f64(x, y, z); }

template <typename T>
__device__ bool skipped(const pcops_legacy_sample_args& a, const T* p) {
  return a.skip_origin && legacy_near_origin(norm2(p[0], p[1], p[2]));
}

template <typename T>
__global__ void rank_points(const legacy_sampling work, const legacy_order order) {
  const pcops_legacy_sample_args& a = work.call;
  for (int64_t at = thread_index(); at < a.batch * a.n; at += thread_count()) {
    const int64_t first = at / a.n * a.n;
    const int64_t k = legacy_point_of_rank(order, static_cast<uint32_t>(at - first));
    if (first == 0) work.by_rank[at] = static_cast<int32_t>(k);
    const T* source = static_cast<const T*>(a.points) + (first + k) * 3;
    const T p[3] = {source[0], source[1], source[2]};
    T* out = static_cast<T*>(work.ranked) + at * 3;
    out[0] = k > 0 && skipped(a, p) ? static_cast<T>(NAN) : p[0];
    out[1] = p[1];
    out[2] = p[2];
  }
}

// Whether the cloud had run out by pick j. Running distances only fall, so it then stays so.
template <typename T>
__device__ bool ran_out(const T* cloud, int64_t n, const int64_t* picks, int64_t j) {
  if (static_cast<uint64_t>(picks[j]) >= static_cast<uint64_t>(n)) return true;
  const T* p = cloud + picks[j] * 3;
  bool coincides = false;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < j; i += kCloudThreads) {
    const T* q = cloud + pcops_clamp(picks[i], 0, n - 1) * 3;
    coincides |= norm2(p[0] - q[0], p[1] - q[1], p[2] - q[2]) == 0;
  }
  return __syncthreads_or(coincides);
}

template <typename T>
__device__ uint32_t best_eligible_rank(const pcops_legacy_sample_args& a, const T* cloud) {
  __shared__ uint32_t best;
  __syncthreads();
  if (threadIdx.x == 0) best = UINT32_MAX;
  __syncthreads();
  for (int64_t rank = threadIdx.x; rank < a.n; rank += kCloudThreads) {
    const T* p = cloud + rank * 3;
    if (isfinite(p[0]) && isfinite(p[1]) && isfinite(p[2]) && !skipped(a, p)) {
      atomicMin(&best, static_cast<uint32_t>(rank));
      break;
    }
  }
  __syncthreads();
  return best == UINT32_MAX ? 0 : best;
}

// One block for each cloud.
template <typename T>
__global__ void __launch_bounds__(kCloudThreads) unrank_picks(const legacy_sampling work) {
  const pcops_legacy_sample_args& a = work.call;
  for (int64_t b = blockIdx.x; b < a.batch; b += gridDim.x) {
    const T* cloud = static_cast<const T*>(work.ranked) + b * a.n * 3;
    const int64_t* picks = work.picks + b * a.m;
    int64_t distinct = 0, limit = a.m;
    for (int64_t j = limit - 1; distinct < limit; j = (distinct + limit) / 2) {
      if (ran_out(cloud, a.n, picks, j)) {
        limit = j;
      } else {
        distinct = j + 1;
      }
    }
    const uint32_t repeated = distinct < a.m ? best_eligible_rank(a, cloud) : 0;
    for (int64_t j = threadIdx.x; j < a.m; j += kCloudThreads) {
      const uint32_t rank = j < distinct ? static_cast<uint32_t>(picks[j]) : repeated;
      a.out[b * a.m + j] = a.n > 0 ? work.by_rank[rank] : 0;
    }
  }
}

__global__ void pad_balls(const legacy_balls a, const int64_t slots) {
  for (int64_t at = thread_index(); at < slots; at += thread_count()) {
    legacy_pad_at(&a, at, a.idx[at] < 0 ? a.idx[at - at % a.call.k] : 0);
  }
}

__global__ void finish_neighbors(const legacy_neighbors a, const int64_t slots) {
  for (int64_t at = thread_index(); at < slots; at += thread_count())
    legacy_neighbor_at(&a, at, at);
}

// A thread for each query, of which there are fewer than 2^31. Each row of blocks takes `share`
// of its neighbours.
__global__ void transpose_neighbors(const legacy_neighbors a, const int64_t share) {
  const int64_t m = a.call.pairs.query.size, k = a.call.k, row = thread_index();
  if (row >= a.call.pairs.batch * m) return;
  const int64_t column = static_cast<uint32_t>(row) % static_cast<uint32_t>(m);
  for (int64_t j = blockIdx.y * share; j < pcops_min((blockIdx.y + 1) * share, k); j++) {
    legacy_neighbor_at(&a, row * k + j, (row - column) * k + j * m + column);
  }
}

// A row of blocks for each side.
__global__ void match_points(const legacy_matches a) {
  const legacy_side side = blockIdx.y == 0 ? a.sides[0] : a.sides[1];
  const int64_t i = thread_index();
  if (i < side.pairs.batch * side.pairs.query.size)
    legacy_match_at(&side, static_cast<uint32_t>(i));
}

__global__ void hash_voxels(const pcops_legacy_hash_args a) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) {
    for (int64_t offset = 0; offset < a.k; offset++) {
      a.out[offset * a.n + i] = legacy_hash_at(&a, offset, i);
    }
  }
}

// A slot's key never changes once it is claimed: only its position falls, to the key's first.
__global__ void insert_keys(const pcops_legacy_find_args a, const legacy_table table) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) {
    const int64_t key = a.keys[i];
    for (uint64_t slot = legacy_home(table, key);; slot = legacy_next(table, slot)) {
      const int32_t held = atomicCAS(table.slots + slot, -1, static_cast<int32_t>(i));
      if (held < 0) break;
      if (a.keys[held] == key) {
        atomicMin(table.slots + slot, static_cast<int32_t>(i));
        break;
      }
    }
  }
}

__global__ void find_queries(const pcops_legacy_find_args a, const legacy_table table) {
  for (int64_t i = thread_index(); i < a.m; i += thread_count()) legacy_find_at(&a, table, i);
}

__global__ void count_points(const pcops_legacy_bins_args a, const pcops_fault_flag fault) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) {
    const int64_t bin = legacy_bin(&a, i, fault);
    if (bin >= 0) atomicAdd(a.counts + bin, 1);
  }
}

__global__ void share_points(const pcops_legacy_bins_args a, const pcops_fault_flag fault) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) legacy_share_at(&a, i, fault);
}

__global__ void weigh_points(const pcops_legacy_weigh_args a) {
  for (int64_t i = thread_index(); i < a.n; i += thread_count()) legacy_weigh_at(&a, i);
}

// A row of blocks for the voxels, then one for each row of the table.
__global__ void regrid_voxels(const pcops_legacy_regrid_args a, const pcops_fault_flag fault) {
  if (blockIdx.y > 0)
    return legacy_regrid_row(&a, blockIdx.y - 1, thread_index(), a.m, thread_count());
  for (int64_t i = thread_index(); i < a.m; i += thread_count()) legacy_regrid_at(&a, i, fault);
}

__global__ void list_pairs(const pcops_legacy_pairs_args a, const pcops_fault_flag fault) {
  for (int64_t p = thread_index(); p < a.pairs; p += thread_count()) legacy_pair_at(&a, p, fault);
}

Shape over(int64_t count) { return {blocks_for(count, kThreads), kThreads}; }

}  // namespace

extern "C" pcops_status pcops_legacy_rank_cuda(pcops_context* ctx, const legacy_sampling* a) {
  return with_real(ctx, a->call.dtype, [&](auto real) {
    return launch(ctx, rank_points<decltype(real)>, over(a->call.batch * a->call.n), *a,
                  legacy_order_of(a->call.n, a->call.threads));
  });
}

extern "C" pcops_status pcops_legacy_unrank_cuda(pcops_context* ctx, const legacy_sampling* a) {
  return with_real(ctx, a->call.dtype, [&](auto real) {
    return launch(ctx, unrank_picks<decltype(real)>, {blocks_for(a->call.batch, 1), kCloudThreads},
                  *a);
  });
}

extern "C" pcops_status pcops_legacy_pad_cuda(pcops_context* ctx, const legacy_balls* a) {
  const int64_t slots = a->call.pairs.batch * a->call.pairs.query.size * a->call.k;
  return launch(ctx, pad_balls, over(slots), *a, slots);
}

extern "C" pcops_status pcops_legacy_finish_cuda(pcops_context* ctx, const legacy_neighbors* a) {
  const int64_t rows = a->call.pairs.batch * a->call.pairs.query.size, k = a->call.k;
  if (!a->call.transposed) return launch(ctx, finish_neighbors, over(rows * k), *a, rows * k);
  const int64_t share = pcops_round_up(pcops_ceil_div(k, 256), 4);
  const dim3 grid(blocks_for(rows, kThreads), blocks_for(k, share));
  return launch(ctx, transpose_neighbors, {grid, kThreads}, *a, share);
}

extern "C" pcops_status pcops_legacy_match_cuda(pcops_context* ctx, const legacy_matches* a) {
  const pcops_cloud_pairs& pairs = a->sides[0].pairs;
  const int64_t most = pairs.batch * pcops_max(pairs.query.size, pairs.points.size);
  return launch(ctx, match_points, {dim3(blocks_for(most, kThreads), 2), kThreads}, *a);
}

extern "C" pcops_status pcops_legacy_hash_cuda(pcops_context* ctx,
                                               const pcops_legacy_hash_args* a) {
  return launch(ctx, hash_voxels, over(a->n), *a);
}

extern "C" pcops_status pcops_legacy_find_cuda(pcops_context* ctx,
                                               const pcops_legacy_find_args* a) {
  legacy_table table = {nullptr, legacy_table_bits(a->n)};
  PCOPS_SCRATCH(ctx, table.slots, int64_t{1} << table.bits);
  PCOPS_TRY(fill_bytes(ctx, table.slots, 0xff, sizeof(int32_t) << table.bits));
  PCOPS_TRY(launch(ctx, insert_keys, over(a->n), *a, table));
  return launch(ctx, find_queries, over(a->m), *a, table);
}

extern "C" pcops_status pcops_legacy_count_cuda(pcops_context* ctx,
                                                const pcops_legacy_bins_args* a) {
  if (a->bins > 0) PCOPS_TRY(fill_bytes(ctx, a->counts, 0, a->bins * sizeof(int32_t)));
  return launch(ctx, count_points, over(a->n), *a, ctx->fault);
}

extern "C" pcops_status pcops_legacy_share_cuda(pcops_context* ctx,
                                                const pcops_legacy_bins_args* a) {
  return launch(ctx, share_points, over(a->n), *a, ctx->fault);
}

extern "C" pcops_status pcops_legacy_weigh_cuda(pcops_context* ctx,
                                                const pcops_legacy_weigh_args* a) {
  return launch(ctx, weigh_points, over(a->n), *a);
}

extern "C" pcops_status pcops_legacy_regrid_cuda(pcops_context* ctx,
                                                 const pcops_legacy_regrid_args* a) {
  const unsigned offsets = a->out_table ? a->size[0] * a->size[1] * a->size[2] : 0;
  const dim3 grid(blocks_for(a->m, 2 * kThreads), 1 + offsets);
  return launch(ctx, regrid_voxels, {grid, kThreads}, *a, ctx->fault);
}

extern "C" pcops_status pcops_legacy_pairs_cuda(pcops_context* ctx,
                                                const pcops_legacy_pairs_args* a) {
  return launch(ctx, list_pairs, over(a->pairs), *a, ctx->fault);
}

}  // namespace pcops
