// Gather and group, which only move elements.
#include "cuda/gather.cuh"

namespace pcops {
namespace {

constexpr int kMaxThreads = 1024;

struct Plan {
  int rows;  // the channels of one block
  int64_t tiles;
  Spans spans;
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

// A thread reads N indices once, and stores N elements at a time in each of the block's rows.
template <typename T, int N, bool kStaged>
__global__ void __launch_bounds__(kMaxThreads)
    copy_columns(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault, int cs) {
  extern __shared__ uint4 shared[];
  T* staged = reinterpret_cast<T*>(shared);
  const int64_t tasks = a.batch * plan.tiles * plan.spans.count;
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int64_t tile = task / plan.spans.count, b = tile / plan.tiles;
    const int64_t first = (task - tile * plan.spans.count) * plan.spans.length;
    const int64_t end = pcops_min(first + plan.spans.length, a.columns);
    const int64_t channel = (tile - b * plan.tiles) * plan.rows, row = b * a.channels + channel;
    const auto rows = static_cast<int>(pcops_min(plan.rows, a.channels - channel));
    const T* features = static_cast<const T*>(a.features) + row * a.points;
    const auto points = static_cast<int>(a.points);
    if constexpr (kStaged) {
      __syncthreads();
      copy_to_shared(staged, features, rows * points);
      __syncthreads();
    }
    for (int64_t m = first + threadIdx.x * N; m < end; m += blockDim.x * N) {
      int64_t raw[N];
      int at[N];
#pragma unroll
      for (int j = 0; j < N; j++) raw[j] = pcops_index_at(a.idx, b * a.columns + m + j);
#pragma unroll
      for (int j = 0; j < N; j++)
        at[j] = static_cast<int>(pcops_checked_index(raw[j], points, fault));
      T* out = static_cast<T*>(a.out) + row * a.columns + m;
      for (int group = 0; group < rows; group += 4) {
        Pack<T, N> packs[4];
#pragma unroll
        for (int c = 0; c < 4; c++) {
#pragma unroll
          for (int j = 0; j < N; j++) {
            packs[c].at[j] = at[j] < 0 || group + c >= rows ? T{0}
                             : kStaged ? staged[(group + c) * points + at[j]]
                                       : __ldg(features + (group + c) * a.points + at[j]);
          }
        }
#pragma unroll
        for (int c = 0; c < 4; c++) {
          if constexpr (sizeof(packs[c]) == 16)
            if (cs) {
              if (group + c < rows)
                __stcs(reinterpret_cast<uint4*>(out + (group + c) * a.columns),
                       *reinterpret_cast<uint4*>(&packs[c]));
              continue;
            }
          if (group + c < rows)
            *reinterpret_cast<Pack<T, N>*>(out + (group + c) * a.columns) = packs[c];
        }
      }
    }
  }
}

template <typename T, int N>
pcops_status launch_copy(pcops_context* ctx, const pcops_gather_args& a) {
  const DeviceInfo device = device_info(ctx);
  const int64_t row_bytes = a.points * int64_t{sizeof(T)};
  const bool staged = knob("G_STAGE", staging_pays(a)) && row_bytes <= device.shared_bytes;
  Plan plan{};
  Shape shape{};
  if (staged) {
    plan.rows = static_cast<int>(
        pcops_clamp(knob("G_KB", 64) * 1024 / row_bytes, 1, pcops_min(a.channels, 16)));
    plan.tiles = pcops_ceil_div(a.channels, plan.rows);
    shape.shared_bytes = plan.rows * row_bytes;
    const int threads =
        knob("G_THREADS", 2 * shape.shared_bytes + 1024 > device.shared_bytes ? kMaxThreads : 512);
    const int64_t resident =
        resident_blocks(device, threads, shape.shared_bytes) * knob("G_MULT", 1);
    plan.spans = cut_columns(a.columns, a.batch * plan.tiles, resident, a.points / 2);
    shape.block = pcops_clamp(pcops_round_up(plan.spans.length / N, 32),
                              a.points > 2048 ? threads : 256, threads);
  } else {
    shape.block = knob("G_THREADS", 256);
    plan.rows = knob("G_ROWS", 4);
    plan.tiles = pcops_ceil_div(a.channels, plan.rows);
    plan.spans = {pcops_ceil_div(a.columns, shape.block.x * N), shape.block.x * N};
  }
  shape.grid = blocks_for(a.batch * plan.tiles * plan.spans.count, 1);
  if (knob("G_GRID", 0)) shape.grid = knob("G_GRID", 0);
  return launch(ctx, staged ? copy_columns<T, N, true> : copy_columns<T, N, false>, shape, a, plan,
                ctx->fault, knob("G_CS", 0));
}

template <typename T>
pcops_status copy(pcops_context* ctx, const pcops_gather_args& a) {
  constexpr int kPack = sizeof(T) == 8 ? 2 : 4;
  const bool packed =
      knob("G_PACK", 1) && a.columns % kPack == 0 && aligned(a.out, kPack * sizeof(T));
  return packed ? launch_copy<T, kPack>(ctx, a) : launch_copy<T, 1>(ctx, a);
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
