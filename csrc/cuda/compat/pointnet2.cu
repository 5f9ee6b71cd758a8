// Reorders clouds for the PointNet++ order of ties, and pads native neighbours as it did.
#include "common/compat/pointnet2.h"
#include "cuda/base/cloud.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 256;
constexpr int kCloudThreads = 1024;

template <typename T>
__device__ bool skipped(const pcops_pointnet2_sample_args& a, const T* p) {
  return a.skip_origin && pointnet2_near_origin(squared_norm(p[0], p[1], p[2]));
}

template <typename T>
__global__ void rank_points(const pointnet2_sampling work) {
  const pcops_pointnet2_sample_args& a = work.call;
  for (int64_t at = thread_index(); at < clouds_rows(&work.clouds, a.batch); at += thread_count()) {
    const int64_t b = cloud_of_row(&work.clouds, a.batch, at);
    const int64_t first = cloud_first_row(&work.clouds, b);
    const int64_t k = pointnet2_point_of_rank(&a, cloud_rows(&work.clouds, b), at - first);
    if (first == cloud_first_index(&work.clouds, b)) work.by_rank[at] = static_cast<int32_t>(k);
    const T* __restrict__ p = static_cast<const T*>(a.points) + (first + k) * work.dims;
    T* __restrict__ out = static_cast<T*>(work.ranked) + at * work.dims;
    const bool skip = k > 0 && skipped(a, p);
    for (int64_t c = 0; c < work.dims; c++) {
      out[c] = skip ? static_cast<T>(NAN) : p[pointnet2_source_axis(&work, c)];
    }
  }
}

// Whether the cloud had run out by pick j. Running distances only fall, so it then stays so.
template <typename T>
__device__ bool ran_out(const T* points, int64_t dims, const int64_t* picks, int64_t j) {
  if (picks[j] < 0) return true;
  const T* p = points + picks[j] * dims;
  bool coincides = false;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < j; i += kCloudThreads) {
    const T* q = points + picks[i] * dims;
    bool same = (p[0] - q[0]) * (p[0] - q[0]) == 0;
    for (int64_t c = 1; same && c < dims; c++) same = (p[c] - q[c]) * (p[c] - q[c]) == 0;
    coincides |= same;
  }
  return __syncthreads_or(coincides);
}

template <typename T>
__device__ uint32_t best_eligible_rank(const pointnet2_sampling& work, const T* cloud, int64_t n) {
  __shared__ uint32_t best;
  __syncthreads();
  if (threadIdx.x == 0) best = UINT32_MAX;
  __syncthreads();
  for (int64_t rank = threadIdx.x; rank < n; rank += kCloudThreads) {
    const T* p = cloud + rank * work.dims;
    bool eligible = !skipped(work.call, p);
    for (int64_t c = 0; c < work.dims; c++) eligible &= isfinite(p[c]);
    if (eligible) {
      atomicMin(&best, static_cast<uint32_t>(rank));
      break;
    }
  }
  __syncthreads();
  return best == UINT32_MAX ? 0 : best;
}

// One block for each cloud.
template <typename T>
__global__ void __launch_bounds__(kCloudThreads) unrank_picks(const pointnet2_sampling work) {
  for (int64_t b = blockIdx.x; b < work.call.batch; b += gridDim.x) {
    const int64_t base = cloud_first_index(&work.clouds, b), m = cloud_rows(&work.outputs, b);
    const int64_t first = cloud_first_row(&work.outputs, b);
    const T* cloud =
        static_cast<const T*>(work.ranked) + cloud_first_row(&work.clouds, b) * work.dims;
    const int64_t* picks = work.picks + first;
    int64_t distinct = 0, limit = m;
    for (int64_t j = limit - 1; distinct < limit; j = (distinct + limit) / 2) {
      if (ran_out(cloud - base * work.dims, work.dims, picks, j)) {
        limit = j;
      } else {
        distinct = j + 1;
      }
    }
    const uint32_t repeated =
        distinct < m ? best_eligible_rank(work, cloud, cloud_rows(&work.clouds, b)) : 0;
    for (int64_t j = threadIdx.x; j < m; j += kCloudThreads) {
      const int64_t rank = j < distinct ? picks[j] - base : repeated;
      work.call.out[first + j] = pointnet2_index_of_rank(&work, b, rank);
    }
  }
}

__global__ void pad_balls(const pointnet2_balls a, const int64_t slots) {
  for (int64_t at = thread_index(); at < slots; at += thread_count()) {
    pointnet2_pad_at(&a, at, a.idx[at] < 0 ? a.idx[at - at % a.call.k] : 0);
  }
}

__global__ void finish_neighbors(const pointnet2_neighbors a, const int64_t slots) {
  for (int64_t at = thread_index(); at < slots; at += thread_count())
    pointnet2_neighbor_at(&a, at, at);
}

// A thread for each query, of which there are fewer than 2^31. Each row of blocks takes `per_row`
// of its neighbours.
__global__ void transpose_neighbors(const pointnet2_neighbors a, const int64_t per_row) {
  const int64_t m = a.call.pairs.query.size, k = a.call.k, row = thread_index();
  if (row >= a.call.pairs.batch * m) return;
  const int64_t column = static_cast<uint32_t>(row) % static_cast<uint32_t>(m);
  for (int64_t j = blockIdx.y * per_row; j < pcops_min((blockIdx.y + 1) * per_row, k); j++) {
    pointnet2_neighbor_at(&a, row * k + j, (row - column) * k + j * m + column);
  }
}

}  // namespace

extern "C" pcops_status pcops_pointnet2_rank_cuda(pcops_context* ctx, const pointnet2_sampling* a) {
  return with_real(ctx, a->call.dtype, [&](auto real) {
    return launch(ctx, rank_points<decltype(real)>, over(clouds_rows(&a->clouds, a->call.batch)),
                  *a);
  });
}

extern "C" pcops_status pcops_pointnet2_unrank_cuda(pcops_context* ctx,
                                                    const pointnet2_sampling* a) {
  return with_real(ctx, a->call.dtype, [&](auto real) {
    return launch(ctx, unrank_picks<decltype(real)>, {blocks_for(a->call.batch, 1), kCloudThreads},
                  *a);
  });
}

extern "C" pcops_status pcops_pointnet2_pad_cuda(pcops_context* ctx, const pointnet2_balls* a) {
  const int64_t slots = a->call.pairs.batch * a->call.pairs.query.size * a->call.k;
  return launch(ctx, pad_balls, over(slots), *a, slots);
}

extern "C" pcops_status pcops_pointnet2_finish_cuda(pcops_context* ctx,
                                                    const pointnet2_neighbors* a) {
  const int64_t rows = a->call.pairs.batch * a->call.pairs.query.size, k = a->call.k;
  if (!a->call.transposed) return launch(ctx, finish_neighbors, over(rows * k), *a, rows * k);
  const int64_t per_row = pcops_round_up(pcops_ceil_div(k, 256), 4);
  const dim3 grid(blocks_for(rows, kThreads), blocks_for(k, per_row));
  return launch(ctx, transpose_neighbors, {grid, kThreads}, *a, per_row);
}

}  // namespace pcops
