// The means of the chamfer distance. The order of each sum depends only on the places of its terms,
// so a result repeats bit for bit, and neither padding nor packing changes it.
#include "common/neighbors/chamfer.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

constexpr int kThreads = 512, kTerms = 8, kPart = kThreads * kTerms;

using Args = pcops_chamfer_mean_args;

__device__ chamfer_tally total_in_warp(chamfer_tally own) {
  return {warp_sum(own.sum), reduce_add(own.count), static_cast<int>(reduce_or(own.seen))};
}

// Only the first warp gets the total. `of_warps` serves once.
__device__ chamfer_tally total_in_block(chamfer_tally own, chamfer_tally* of_warps) {
  own = total_in_warp(own);
  if (lane_index() == 0) of_warps[warp_index()] = own;
  __syncthreads();
  if (warp_index() > 0) return own;
  return total_in_warp(threadIdx.x < kThreads / 32 ? of_warps[threadIdx.x] : chamfer_tally{});
}

__host__ __device__ const pcops_clouds* clouds_of(const Args& args, int side) {
  return side ? &args.chamfer.pairs.points : &args.chamfer.pairs.query;
}

// A thread's share of one part of a cloud.
template <typename T>
__device__ chamfer_tally tally_terms(const Args& args, int side, int64_t b, int64_t part,
                                     pcops_fault_flag fault) {
  const pcops_clouds* clouds = clouds_of(args, side);
  const int64_t start = cloud_first_row(clouds, b), end = start + cloud_length(clouds, b, fault);
  const int64_t first = start + part * kPart + threadIdx.x, dim = args.chamfer.pairs.dim;
  const T* dist2 = static_cast<const T*>(args.dist2[side]);
  T terms[kTerms];
#pragma unroll
  for (int j = 0; j < kTerms; j++) {
    terms[j] = first + j * kThreads < end ? dist2[first + j * kThreads] : 0;
  }
  chamfer_tally tally{};
#pragma unroll
  for (int j = 0; j < kTerms; j++) {
    const int64_t row = first + j * kThreads;
    if (row >= end) continue;
    // Only an infinite distance can stand for a missing neighbour.
    if (isinf(terms[j]) && args.chamfer.idx[side][row] < 0) {
      tally.seen |= kind_of_point(static_cast<const T*>(clouds->data) + row * dim, dim);
    } else {
      tally.sum += terms[j];
      tally.count++;
    }
  }
  return tally;
}

template <typename T>
__device__ void write_mean(const pcops_chamfer_args& args, int64_t b, const chamfer_tally* sides) {
  if (threadIdx.x > 0) return;
  write_chamfer(sides, args.pairs.batch, static_cast<T*>(args.distance) + b,
                static_cast<T*>(args.weight) + b);
}

// A block takes one pair of clouds, of one part each.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    tally_pairs(const __grid_constant__ Args args, pcops_fault_flag fault) {
  __shared__ chamfer_tally of_warps[2][kThreads / 32];
  chamfer_tally sides[2];
#pragma unroll
  for (int side = 0; side < 2; side++)
    sides[side] = tally_terms<T>(args, side, blockIdx.x, 0, fault);
#pragma unroll
  for (int side = 0; side < 2; side++) sides[side] = total_in_block(sides[side], of_warps[side]);
  write_mean<T>(args.chamfer, blockIdx.x, sides);
}

// A block takes one part. Those of side 1 follow the `of_first` of side 0.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    tally_parts(const __grid_constant__ Args args, unsigned of_first, chamfer_tally* tallies,
                pcops_fault_flag fault) {
  __shared__ chamfer_tally of_warps[kThreads / 32];
  const int side = blockIdx.x >= of_first;
  const unsigned tile = blockIdx.x - (side ? of_first : 0);
  const int64_t b = cloud_of_tile(clouds_of(args, side), args.chamfer.pairs.batch, tile, kPart);
  const int64_t part = tile - cloud_first_tile(clouds_of(args, side), b, kPart);
  const chamfer_tally tally = total_in_block(tally_terms<T>(args, side, b, part, fault), of_warps);
  if (threadIdx.x == 0) tallies[blockIdx.x] = tally;
}

// A warp takes one pair of clouds.
template <typename T>
__global__ void join_parts(const __grid_constant__ Args args, unsigned of_first,
                           const chamfer_tally* tallies) {
  chamfer_tally sides[2];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const pcops_clouds* clouds = clouds_of(args, side);
    const int64_t end = cloud_first_tile(clouds, blockIdx.x + 1, kPart);
    chamfer_tally own{};
    for (int64_t i = cloud_first_tile(clouds, blockIdx.x, kPart) + threadIdx.x; i < end; i += 32) {
      const chamfer_tally part = tallies[side * of_first + i];
      own = {own.sum + part.sum, own.count + part.count, own.seen | part.seen};
    }
    sides[side] = total_in_warp(own);
  }
  write_mean<T>(args.chamfer, blockIdx.x, sides);
}

template <typename T>
pcops_status average(pcops_context* ctx, const Args& args) {
  const pcops_cloud_pairs& pairs = args.chamfer.pairs;
  const auto batch = static_cast<unsigned>(pairs.batch);
  if (pcops_max(pairs.query.size, pairs.points.size) <= kPart) {
    return launch(ctx, tally_pairs<T>, {batch, kThreads}, args, ctx->fault);
  }
  const auto of_first = static_cast<unsigned>(clouds_tiles(&pairs.query, batch, kPart));
  const auto parts = static_cast<unsigned>(of_first + clouds_tiles(&pairs.points, batch, kPart));
  chamfer_tally* tallies = nullptr;
  PCOPS_TRY_ALLOCATE(ctx, tallies, parts);
  PCOPS_TRY(launch(ctx, tally_parts<T>, {parts, kThreads}, args, of_first, tallies, ctx->fault));
  return launch(ctx, join_parts<T>, {batch, 32}, args, of_first, tallies);
}

}  // namespace
}  // namespace pcops

extern "C" pcops_status pcops_chamfer_mean_cuda(pcops_context* ctx,
                                                const pcops_chamfer_mean_args* args) {
  return pcops::with_real(ctx, args->chamfer.pairs.dtype,
                          [&](auto type) { return pcops::average<decltype(type)>(ctx, *args); });
}
