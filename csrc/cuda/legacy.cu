#include "common/legacy.h"
#include "cuda/runtime.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kCloudThreads = 1024;

__device__ float norm2(float x, float y, float z) { return pcops_dist2_f32(x, y, z); }
__device__ double norm2(double x, double y, double z) { return pcops_dist2_f64(x, y, z); }

template <typename T>
__device__ bool skipped(const pcops_legacy_fps_args& a, const T* p) {
  return a.skip_origin && legacy_near_origin(norm2(p[0], p[1], p[2]));
}

template <typename T>
__global__ void rank_points(const pcops_legacy_fps_args a, const legacy_order order) {
  for (int64_t at = thread_index(); at < a.batch * a.n; at += thread_count()) {
    const int64_t first = at / a.n * a.n;
    const int64_t k = legacy_point_of_rank(order, static_cast<uint32_t>(at - first));
    const T* source = static_cast<const T*>(a.points) + (first + k) * 3;
    const T p[3] = {source[0], source[1], source[2]};
    T* out = static_cast<T*>(a.ranked) + at * 3;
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
__device__ uint32_t best_eligible_rank(const pcops_legacy_fps_args& a, const T* cloud) {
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
__global__ void __launch_bounds__(kCloudThreads)
    unrank_picks(const pcops_legacy_fps_args a, const legacy_order order) {
  for (int64_t b = blockIdx.x; b < a.batch; b += gridDim.x) {
    const T* cloud = static_cast<const T*>(a.ranked) + b * a.n * 3;
    const int64_t* picks = a.picks + b * a.m;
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
      a.out[b * a.m + j] = static_cast<int32_t>(legacy_point_of_rank(order, rank));
    }
  }
}

__global__ void pad_rows(const pcops_legacy_pad_args a) {
  for (int64_t at = thread_index(); at < a.rows * a.k; at += thread_count()) {
    legacy_pad_at(&a, at, a.in[at] < 0 ? a.in[at - at % a.k] : 0);
  }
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

__global__ void list_pairs(const pcops_legacy_pairs_args a, const pcops_fault_flag fault) {
  for (int64_t p = thread_index(); p < a.pairs; p += thread_count()) legacy_pair_at(&a, p, fault);
}

Shape over(int64_t count) { return {blocks_for(count, kThreads), kThreads}; }

}  // namespace

extern "C" pcops_status pcops_legacy_rank_cuda(pcops_context* ctx, const pcops_legacy_fps_args* a) {
  return with_real(ctx, a->dtype, [&](auto real) {
    return launch(ctx, rank_points<decltype(real)>, over(a->batch * a->n), *a,
                  legacy_order_of(a->n, a->threads));
  });
}

extern "C" pcops_status pcops_legacy_unrank_cuda(pcops_context* ctx,
                                                 const pcops_legacy_fps_args* a) {
  return with_real(ctx, a->dtype, [&](auto real) {
    return launch(ctx, unrank_picks<decltype(real)>, {blocks_for(a->batch, 1), kCloudThreads}, *a,
                  legacy_order_of(a->n, a->threads));
  });
}

extern "C" pcops_status pcops_legacy_pad_cuda(pcops_context* ctx, const pcops_legacy_pad_args* a) {
  return launch(ctx, pad_rows, over(a->rows * a->k), *a);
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

extern "C" pcops_status pcops_legacy_pairs_cuda(pcops_context* ctx,
                                                const pcops_legacy_pairs_args* a) {
  return launch(ctx, list_pairs, over(a->pairs), *a, ctx->fault);
}

}  // namespace pcops
