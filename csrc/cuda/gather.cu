// Gather and group, which only move elements.
#include "cuda/gather.cuh"

namespace pcops {
namespace {

constexpr int kDirectRows = 4;

struct Plan {
  int rows;  // the channels of one block
  int64_t tiles;
  Spans spans;

  __host__ __device__ int64_t tasks(const pcops_gather_args& a) const { return a.batch * tiles * spans.count; }
};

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

// The share of one block: `rows` rows from `row` on, and the columns from `first` to `end`.
struct Task {
  int64_t b, row;
  int rows;
  unsigned first, end;

  __device__ Task(const pcops_gather_args& a, const Plan& plan, int64_t number) {
    const int64_t tile = number / plan.spans.count;
    b = tile / plan.tiles;
    const int64_t channel = (tile - b * plan.tiles) * plan.rows;
    row = b * a.channels + channel;
    rows = static_cast<int>(pcops_min(plan.rows, a.channels - channel));
    first = static_cast<unsigned>((number - tile * plan.spans.count) * plan.spans.length);
    end = static_cast<unsigned>(pcops_min(first + plan.spans.length, a.columns));
  }
};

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
    LoadedIndex next[N];
    const auto load = [&](unsigned m) {
      if (m >= task.end) return;
#pragma unroll
      for (int j = 0; j < N; j++) next[j].load(a.idx, task.b * a.columns + m + j);
    };
    load(task.first + threadIdx.x * N);
    __syncthreads();
    copy_to_shared(staged, static_cast<const T*>(a.features) + task.row * points, task.rows * points);
    __syncthreads();
    for (unsigned m = task.first + threadIdx.x * N; m < task.end; m += blockDim.x * N) {
      int at[N];
#pragma unroll
      for (int j = 0; j < N; j++) at[j] = next[j].checked(a.idx, points, bad);
      load(m + blockDim.x * N);
      T* out = static_cast<T*>(a.out) + task.row * a.columns + m;
#pragma unroll 4
      for (int c = 0; c < task.rows; c++) {
        Pack<T, N> pack;
#pragma unroll
        for (int j = 0; j < N; j++) pack.at[j] = at[j] < 0 ? T{0} : staged[c * points + at[j]];
        store_streaming(reinterpret_cast<Pack<T, N>*>(out + c * a.columns), pack);
      }
    }
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
}

template <typename T, int kMode>
__device__ __forceinline__ T fetch(const T* p) {
  if constexpr (sizeof(T) != 4 || kMode == 0) return __ldg(p);
  else {
    T v;
    if (kMode == 1) asm("ld.global.nc.L1::no_allocate.L2::64B.b32 %0, [%1];" : "=r"(v) : "l"(p));
    if (kMode == 2) v = __ldcg(p);
    if (kMode == 3) v = __ldcs(p);
    if (kMode == 4) asm("ld.global.nc.L2::64B.b32 %0, [%1];" : "=r"(v) : "l"(p));
    if (kMode == 5) asm("ld.global.nc.L2::128B.b32 %0, [%1];" : "=r"(v) : "l"(p));
    if (kMode == 6) asm("ld.global.cs.L2::64B.b32 %0, [%1];" : "=r"(v) : "l"(p));
    return v;
  }
}

// Blocks that run together read the same few rows, so each sector leaves memory once.
template <typename T, int kMode = 0>
__global__ void __launch_bounds__(kMaxThreads)
    copy_direct(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault) {
  for (int64_t number = blockIdx.x; number < plan.tasks(a); number += gridDim.x) {
    const Task task(a, plan, number);
    const unsigned m = task.first + threadIdx.x;
    if (m >= task.end) continue;
    const int64_t at = pcops_checked_index(pcops_index_at(a.idx, task.b * a.columns + m), a.points, fault);
    const T* features = static_cast<const T*>(a.features) + task.row * a.points + at;
    T values[kDirectRows];
#pragma unroll
    for (int c = 0; c < kDirectRows; c++) {
      values[c] = at >= 0 && c < task.rows ? fetch<T, kMode>(features + c * a.points) : T{0};
    }
    T* out = static_cast<T*>(a.out) + task.row * a.columns + m;
#pragma unroll
    for (int c = 0; c < kDirectRows; c++) {
      if (c < task.rows) store_streaming(out + c * a.columns, values[c]);
    }
  }
}

template <typename T>
pcops_status copy(pcops_context* ctx, const pcops_gather_args& a) {
  const DeviceInfo device = device_info(ctx);
  const int64_t row_bytes = a.points * int64_t{sizeof(T)};
  if (!knob("G_STAGE", staging_pays(a)) || row_bytes > device.shared_bytes) {
    const int kThreads = knob("G_THREADS", 256), rows = knob("G_ROWS", 2);
    const Plan plan = {rows, pcops_ceil_div(a.channels, rows), {pcops_ceil_div(a.columns, kThreads), kThreads}};
    auto kernel = copy_direct<T>;
    if constexpr (sizeof(T) == 4) {
      const decltype(kernel) all[] = {kernel, copy_direct<T, 1>, copy_direct<T, 2>, copy_direct<T, 3>, copy_direct<T, 4>, copy_direct<T, 5>, copy_direct<T, 6>};
      kernel = all[knob("G_LD", 0)];
    }
    return launch(ctx, kernel, {blocks_for(plan.tasks(a), 1), unsigned(kThreads)}, a, plan, ctx->fault);
  }

  // Below four rows, reading the indices outweighs writing the output.
  const int64_t wanted = pcops_clamp(knob("G_KB", 32) * 1024 / row_bytes, 4, 16);
  Plan plan{};
  plan.rows = static_cast<int>(pcops_min(pcops_min(wanted, a.channels), device.shared_bytes / row_bytes));
  plan.tiles = pcops_ceil_div(a.channels, plan.rows);
  const size_t shared = plan.rows * row_bytes;
  const unsigned threads = knob("G_THREADS", threads_for(device, shared));
  plan.spans = cut_columns(a.columns, a.batch * plan.tiles, resident_blocks(device, threads, shared) * knob("G_MULT", 1), a.points / 2);
  constexpr int kPack = sizeof(T) == 8 ? 2 : 4;
  const bool packed = knob("G_PACK", 1) && a.columns % kPack == 0 && aligned(a.out, kPack * sizeof(T));
  return launch(ctx, packed ? copy_staged<T, kPack> : copy_staged<T, 1>,
                {blocks_for(plan.tasks(a), 1), threads, shared}, a, plan, ctx->fault);
}

}  // namespace

extern "C" pcops_status pcops_gather_cuda(pcops_context* ctx, const pcops_gather_args* a) {
  if (a->weight != nullptr || a->neighbors == 0) return interpolate(ctx, *a);
  return with_floating(ctx, a->dtype, [&](auto element) {
    constexpr size_t kSize = sizeof element;
    using Wide = std::conditional_t<kSize == 4, uint32_t, uint64_t>;
    return copy<std::conditional_t<kSize == 2, uint16_t, Wide>>(ctx, *a);
  });
}

}  // namespace pcops
