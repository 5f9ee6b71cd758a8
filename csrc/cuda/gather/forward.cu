// Gather and group, which only move elements.
#include "common/gather/kernels.h"
#include "cuda/gather/flat.cuh"
#include "cuda/gather/gather.cuh"

namespace pcops {
namespace {

constexpr int kStagedBytes = 64 * 1024;  // what a block aims to hold

template <typename T>
__device__ void copy_to_shared(T* to, const T* from, int count) {
  constexpr int kPack = 16 / sizeof(T);
  const int packs = aligned(from, 16) ? count / kPack : 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    reinterpret_cast<uint4*>(to)[i] = __ldg(reinterpret_cast<const uint4*>(from) + i);
  }
#pragma unroll 4
  for (int i = packs * kPack + threadIdx.x; i < count; i += blockDim.x) to[i] = __ldg(from + i);
}

// A thread reads N indices once, a step ahead, and stores N elements at a time in each row.
template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    copy_staged(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault) {
  extern __shared__ uint4 shared[];
  T* staged = reinterpret_cast<T*>(shared);
  const auto points = static_cast<int>(a.points);
  bool bad = false;
  for (int64_t number = blockIdx.x; number < plan.tasks(a); number += gridDim.x) {
    const Task task(a, plan, number);
    const int64_t channel = task.slice * plan.width, row = task.b * a.channels + channel;
    const auto rows = static_cast<int>(pcops_min(plan.width, a.channels - channel));
    LoadedIndex next[N];
    const auto load = [&](unsigned m) {
      if (m >= task.end) return;
#pragma unroll
      for (int j = 0; j < N; j++) next[j].load(a.idx, task.b * a.columns + m + j);
    };
    load(task.first + threadIdx.x * N);
    __syncthreads();
    copy_to_shared(staged, static_cast<const T*>(a.features) + row * points, rows * points);
    __syncthreads();
    for (unsigned m = task.first + threadIdx.x * N; m < task.end; m += blockDim.x * N) {
      int at[N];
#pragma unroll
      for (int j = 0; j < N; j++) at[j] = next[j].checked(a.idx, points, bad);
      load(m + blockDim.x * N);
      T* out = static_cast<T*>(a.out) + row * a.columns + m;
#pragma unroll 4
      for (int c = 0; c < rows; c++) {
        Pack<T, N> pack;
#pragma unroll
        for (int j = 0; j < N; j++) pack.at[j] = at[j] < 0 ? T{0} : staged[c * points + at[j]];
        store_streaming(reinterpret_cast<Pack<T, N>*>(out + c * a.columns), pack);
      }
    }
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
}

// A thread copies one element, so that few rows are in flight and each sector leaves memory once.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    copy_direct(const pcops_gather_args a, const pcops_fault_flag fault) {
  const int64_t m = thread_index();
  if (m >= a.columns) return;
  bool bad = false;
  each_slab<1>(a.batch, a.channels, [&](const Slab& slab) {
    LoadedIndex loaded;
    loaded.load(a.idx, slab.b * a.columns + m);
    const int at = loaded.checked(a.idx, static_cast<int>(a.points), bad);
    const T* row = static_cast<const T*>(a.features) + slab.row * a.points;
    store_streaming(static_cast<T*>(a.out) + slab.row * a.columns + m,
                    at < 0 ? T{0} : __ldcs(row + at));
  });
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    copy_interleaved(const pcops_gather_args a, const Pack<T, kSlab<T>>* __restrict__ sectors,
                     const pcops_fault_flag fault) {
  const int64_t m = thread_index();
  if (m >= a.columns) return;
  each_slab<kSlab<T>>(a.batch, a.channels, [&](const Slab& slab) {
    const int64_t at =
        pcops_checked_index(pcops_index_at(a.idx, slab.b * a.columns + m), a.points, fault);
    Pack<T, kSlab<T>> values = {};
    if (at >= 0) values = sectors[slab.number * a.points + at];
    T* out = static_cast<T*>(a.out) + slab.row * a.columns + m;
#pragma unroll
    for (int c = 0; c < kSlab<T>; c++, out += a.columns) {
      if (c < slab.channels) store_streaming(out, values.at[c]);
    }
  });
}

template <typename T>
pcops_status copy_unstaged(pcops_context* ctx, const pcops_gather_args& a, Source source) {
  const auto shape = [&](int most_threads, int width) {
    const auto threads =
        static_cast<unsigned>(pcops_min(most_threads, pcops_round_up(a.columns, 32)));
    return Shape{slab_grid(blocks_for(a.columns, threads), a.batch, a.channels, width), threads};
  };
  if (source == Source::kDirect)
    return launch(ctx, copy_direct<T>, shape(kMaxThreads, 1), a, ctx->fault);
  const void* slabs = nullptr;
  PCOPS_TRY(interleave(ctx, a.dtype, a.features, a.batch, a.channels, a.points, &slabs));
  return launch(ctx, copy_interleaved<T>, shape(256, kSlab<T>), a,
                static_cast<const Pack<T, kSlab<T>>*>(slabs), ctx->fault);
}

template <typename T>
pcops_status copy(pcops_context* ctx, const pcops_gather_args& a) {
  const DeviceInfo device = device_info(ctx);
  const int64_t row_bytes = a.points * int64_t{sizeof(T)};
  const Source source = choose_source(a, device, CUDA_GATHER_DIRECT, row_bytes);
  if (source == Source::kFlat) return flat::read(ctx, a);
  if (source != Source::kStaged) return copy_unstaged<T>(ctx, a, source);

  // Below four rows, reading the indices outweighs writing the output.
  const int64_t wanted = pcops_min(pcops_clamp(kStagedBytes / row_bytes, 4, 16), a.channels);
  const auto width = static_cast<int>(pcops_min(wanted, device.shared_bytes / row_bytes));
  const int64_t slices = pcops_ceil_div(a.channels, width);
  const size_t shared = width * row_bytes;
  const unsigned threads =
      shared >= kStagedBytes * 3 / 4 ? kMaxThreads : threads_for(device, shared);
  const int64_t resident = resident_blocks(device, threads, shared);
  const Plan plan = {width, slices,
                     cut_columns(a.columns, a.batch * slices, resident, a.points / 2)};
  constexpr int kPack = sizeof(T) == 8 ? 2 : 4;
  const bool packed = a.columns % kPack == 0 && aligned(a.out, kPack * sizeof(T));
  return launch(ctx, packed ? copy_staged<T, kPack> : copy_staged<T, 1>,
                {blocks_for(plan.tasks(a), 1), threads, shared}, a, plan, ctx->fault);
}

}  // namespace

extern "C" pcops_status pcops_gather_cuda(pcops_context* ctx, const pcops_gather_args* a) {
  if (a->weight != nullptr || a->neighbors == 0) return interpolate(ctx, *a);
  return with_floating_bits(ctx, a->dtype,
                            [&](auto bits) { return copy<decltype(bits)>(ctx, *a); });
}

}  // namespace pcops
