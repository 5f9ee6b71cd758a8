// The means of the chamfer distance. The order of each sum depends only on the places of its terms,
// so a result repeats bit for bit, and padding does not change it.
#include "common/neighbors/search.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 512, kTerms = 8, kPart = kThreads * kTerms;

// The distances of each side, and their number.
struct Tally {
  double sum[2];
  int count[2];

  __device__ void add(const Tally& other) {
    for (int side = 0; side < 2; side++) {
      sum[side] += other.sum[side];
      count[side] += other.count[side];
    }
  }

  __device__ Tally total_in_warp() const {
    Tally all;
    for (int side = 0; side < 2; side++) {
      all.sum[side] = warp_sum(sum[side]);
      all.count[side] = __reduce_add_sync(kFullWarp, count[side]);
    }
    return all;
  }
};

// For one warp.
template <typename T>
__device__ void write_mean(const pcops_chamfer_args& args, int64_t b, const Tally& all) {
  if (lane_index() != 0) return;
  double distance = 0;
  for (int side = 0; side < 2; side++) {
    const double weight = all.count[side] > 0 ? 1.0 / all.count[side] : 0;
    static_cast<T*>(args.weight)[side * args.pairs.batch + b] = static_cast<T>(weight);
    distance += all.sum[side] * weight;
  }
  static_cast<T*>(args.distance)[b] = static_cast<T>(distance);
}

// A block takes one part of both sides. Without `tallies`, that is all of them.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    tally_parts(pcops_chamfer_mean_args args, unsigned parts, Tally* tallies) {
  __shared__ Tally of_warps[kThreads / 32];
  const pcops_chamfer_args& chamfer = args.chamfer;
  const int64_t b = blockIdx.x / parts, first = int64_t{blockIdx.x % parts} * kPart + threadIdx.x;
  Tally tally{};
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const pcops_clouds clouds = side ? chamfer.pairs.points : chamfer.pairs.query;
    const int64_t first_row = cloud_first_row(&clouds, b), size = cloud_rows(&clouds, b);
    const T* dist2 = static_cast<const T*>(args.dist2[side]) + first_row;
    T terms[kTerms];
#pragma unroll
    for (int j = 0; j < kTerms; j++) {
      terms[j] = first + j * kThreads < size ? dist2[first + j * kThreads] : 0;
    }
#pragma unroll
    for (int j = 0; j < kTerms; j++) {
      const int64_t i = first + j * kThreads;
      // Only an infinite distance can stand for a missing neighbour.
      if (i >= size || (isinf(terms[j]) && chamfer.idx[side][first_row + i] < 0)) continue;
      tally.sum[side] += terms[j];
      tally.count[side]++;
    }
  }
  tally = tally.total_in_warp();
  if (lane_index() == 0) of_warps[warp_index()] = tally;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  tally = (threadIdx.x < kThreads / 32 ? of_warps[threadIdx.x] : Tally{}).total_in_warp();
  if (!tallies) return write_mean<T>(chamfer, b, tally);
  if (threadIdx.x == 0) tallies[blockIdx.x] = tally;
}

// A warp takes one pair of clouds.
template <typename T>
__global__ void join_parts(pcops_chamfer_args args, unsigned parts, const Tally* tallies) {
  Tally tally{};
  for (unsigned i = threadIdx.x; i < parts; i += 32) tally.add(tallies[blockIdx.x * parts + i]);
  write_mean<T>(args, blockIdx.x, tally.total_in_warp());
}

template <typename T>
pcops_status average(pcops_context* ctx, const pcops_chamfer_mean_args& args) {
  const pcops_cloud_pairs& pairs = args.chamfer.pairs;
  const unsigned batch = pairs.batch;
  const unsigned parts = blocks_for(pcops_max(pairs.query.size, pairs.points.size), kPart);
  if (parts == 1) return launch(ctx, tally_parts<T>, {batch, kThreads}, args, parts, nullptr);
  Tally* tallies = nullptr;
  PCOPS_TRY_ALLOCATE(ctx, tallies, batch * parts);
  PCOPS_TRY(launch(ctx, tally_parts<T>, {batch * parts, kThreads}, args, parts, tallies));
  return launch(ctx, join_parts<T>, {batch, 32}, args.chamfer, parts, tallies);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_chamfer_mean_cuda(pcops_context* ctx,
                                                const pcops_chamfer_mean_args* args) {
  return pcops::with_real(ctx, args->chamfer.pairs.dtype,
                          [&](auto type) { return pcops::average<decltype(type)>(ctx, *args); });
}
