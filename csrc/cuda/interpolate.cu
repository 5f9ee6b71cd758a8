// Interpolation and the gradient of its weights. Both read several channels at each index, so rows
// are staged transposed: one 16-byte read then fetches a point's value in a whole pack of channels.
#include "cuda/gather.cuh"

namespace pcops {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kPlanes = 2;    // packs of channels that share one read of the indices
constexpr int kInFlight = 3;  // neighbours whose indices are loaded together
constexpr int kMaxSlices = 32;

template <typename T>
constexpr int kPack = 16 / sizeof(T);

// A block serves the channel tiles `slice`, `slice + slices`, ... of one cloud.
struct Plan {
  int width;  // the channels of a tile
  int64_t slices;
  Spans spans;
  bool staged;
};

struct Task {
  int64_t b, slice, first, end;

  __device__ Task(const pcops_gather_args& a, const Plan& plan, int64_t number) {
    const int64_t tile = number / plan.spans.count;
    b = tile / plan.slices;
    slice = tile - b * plan.slices;
    first = (number - tile * plan.spans.count) * plan.spans.length;
    end = pcops_min(first + plan.spans.length, a.columns);
  }
};

// A tile of feature rows. All threads of the block construct it together.
template <typename T, bool kStaged>
struct Tile {
  int64_t row;
  int channels, points;
  const T* rows;

  __device__ Tile(const pcops_gather_args& a, const Plan& plan, int64_t b, int64_t channel)
      : row(b * a.channels + channel),
        channels(static_cast<int>(pcops_min(plan.width, a.channels - channel))),
        points(static_cast<int>(a.points)),
        rows(static_cast<const T*>(a.features) + row * a.points) {
    if constexpr (!kStaged) return;
    __syncthreads();
    for (int plane = 0; has(plane); plane++) {
#pragma unroll 4
      for (int n = threadIdx.x; n < points; n += blockDim.x) table(plane)[n] = read(plane, n);
    }
    __syncthreads();
  }

  __device__ bool has(int plane) const { return plane * kPack<T> < channels; }
  __device__ Pack<T> at(int plane, int n) const {
    return kStaged ? table(plane)[n] : read(plane, n);
  }

 private:
  __device__ Pack<T>* table(int plane) const {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<Pack<T>*>(shared) + plane * points;
  }
  __device__ Pack<T> read(int plane, int n) const {
    const int skipped = plane * kPack<T>;
    return read_column<kPack<T>>(rows + int64_t{skipped} * points + n, points, channels - skipped);
  }
};

// The checked indices from `entry` on, with -1 from `end` on.
__device__ __forceinline__ void read_indices(int (&at)[kInFlight], const pcops_gather_args& a,
                                             int64_t entry, int64_t end, pcops_fault_flag fault) {
  int64_t raw[kInFlight];
#pragma unroll
  for (int j = 0; j < kInFlight; j++)
    raw[j] = entry + j < end ? pcops_index_at(a.idx, entry + j) : -1;
#pragma unroll
  for (int j = 0; j < kInFlight; j++)
    at[j] = static_cast<int>(pcops_checked_index(raw[j], a.points, fault));
}

template <typename T, bool kStaged>
__global__ void __launch_bounds__(kMaxThreads)
    blend_columns(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault,
                  int cs) {
  using R = Real<T>;
  const int64_t tasks = a.batch * plan.slices * plan.spans.count;
  for (int64_t number = blockIdx.x; number < tasks; number += gridDim.x) {
    const Task task(a, plan, number);
    const Tile<T, kStaged> tile(a, plan, task.b, task.slice * plan.width);
    for (int64_t m = task.first + threadIdx.x; m < task.end; m += blockDim.x) {
      R sums[kPlanes * kPack<T>] = {};
      const int64_t end = (task.b * a.columns + m + 1) * a.neighbors;
#pragma unroll 1
      for (int64_t entry = end - a.neighbors; entry < end; entry += kInFlight) {
        R weights[kInFlight];
#pragma unroll
        for (int j = 0; j < kInFlight; j++) {
          weights[j] = entry + j < end ? __ldg(static_cast<const R*>(a.weight) + entry + j) : 0;
        }
        int at[kInFlight];
        read_indices(at, a, entry, end, fault);
#pragma unroll
        for (int j = 0; j < kInFlight; j++) {
#pragma unroll
          for (int plane = 0; plane < kPlanes; plane++) {
            if (at[j] < 0 || !tile.has(plane)) continue;
            const Pack<T> values = tile.at(plane, at[j]);
            R* sum = sums + plane * kPack<T>;
#pragma unroll
            for (int c = 0; c < kPack<T>; c++) sum[c] = fma(weights[j], R(values.at[c]), sum[c]);
          }
        }
      }
      T* out = static_cast<T*>(a.out) + tile.row * a.columns + m;
#pragma unroll
      for (int c = 0; c < kPlanes * kPack<T>; c++) {
        if (c < tile.channels) {
          if (cs)
            __stcs(out + c * a.columns, T(sums[c]));
          else
            out[c * a.columns] = T(sums[c]);
        }
      }
    }
  }
}

// Sums over one slice of the channels into `partial`, which is (slices, batch, columns, neighbors).
template <typename T, bool kStaged>
__global__ void __launch_bounds__(kMaxThreads)
    multiply_columns(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault,
                     Real<T>* partial) {
  using R = Real<T>;
  const int64_t tasks = a.batch * plan.slices * plan.spans.count;
  for (int64_t number = blockIdx.x; number < tasks; number += gridDim.x) {
    const Task task(a, plan, number);
    R* out = partial + task.slice * a.batch * a.columns * a.neighbors;
    const int64_t opening = task.slice * plan.width;
    for (int64_t channel = opening; channel < a.channels; channel += plan.slices * plan.width) {
      const Tile<T, kStaged> tile(a, plan, task.b, channel);
      for (int64_t m = task.first + threadIdx.x; m < task.end; m += blockDim.x) {
        const auto grad = read_column<kPlanes * kPack<T>>(
            static_cast<const T*>(a.grad) + tile.row * a.columns + m, a.columns, tile.channels);
        const int64_t end = (task.b * a.columns + m + 1) * a.neighbors;
#pragma unroll 1
        for (int64_t entry = end - a.neighbors; entry < end; entry += kInFlight) {
          int at[kInFlight];
          read_indices(at, a, entry, end, fault);
#pragma unroll
          for (int j = 0; j < kInFlight; j++) {
            if (entry + j >= end) break;
            R sum = 0;
#pragma unroll
            for (int plane = 0; plane < kPlanes; plane++) {
              if (at[j] < 0 || !tile.has(plane)) continue;
              const Pack<T> values = tile.at(plane, at[j]);
#pragma unroll
              for (int c = 0; c < kPack<T>; c++) {
                sum = fma(R(grad.at[plane * kPack<T> + c]), R(values.at[c]), sum);
              }
            }
            out[entry + j] = channel == opening ? sum : out[entry + j] + sum;
          }
        }
      }
    }
  }
}

template <typename R>
__global__ void add_slices(const R* __restrict__ partial, int slices, int64_t count,
                           R* __restrict__ out) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    R sum = 0;
#pragma unroll 8
    for (int slice = 0; slice < slices; slice++) sum += partial[slice * count + i];
    out[i] = sum;
  }
}

// With `few_slices`, no more slices than it takes to fill the device; otherwise one for each tile.
Plan make_plan(const pcops_context* ctx, const pcops_gather_args& a, bool few_slices,
               Shape* shape) {
  const DeviceInfo device = device_info(ctx);
  const int pack = 16 / pcops_dtype_size(a.dtype);
  const int64_t plane_bytes = 16 * a.points;
  Plan plan{};
  plan.staged = knob("I_STAGE", staging_pays(a)) && plane_bytes <= device.shared_bytes;
  const bool both =
      a.channels > pack && (!plan.staged || kPlanes * plane_bytes <= device.shared_bytes);
  const int planes = knob("I_PLANES", both ? kPlanes : 1);
  plan.width = planes * pack;
  shape->shared_bytes = plan.staged ? planes * plane_bytes : 0;
  const int threads =
      knob("I_THREADS", shape->shared_bytes <= 16 * 1024                        ? 256
                        : 2 * shape->shared_bytes + 1024 <= device.shared_bytes ? 512
                                                                                : kMaxThreads);
  const int64_t resident = resident_blocks(device, threads, shape->shared_bytes);
  plan.slices = pcops_ceil_div(a.channels, plan.width);
  if (few_slices)
    plan.slices = pcops_clamp(resident / a.batch, 1, pcops_min(plan.slices, kMaxSlices));
  plan.spans = plan.staged ? cut_columns(a.columns, a.batch * plan.slices, resident,
                                         a.points / pcops_max(a.neighbors, 1))
                           : Spans{pcops_ceil_div(a.columns, threads), threads};
  shape->grid = blocks_for(a.batch * plan.slices * plan.spans.count, 1);
  shape->block = threads;
  return plan;
}

template <typename T>
pcops_status multiply(pcops_context* ctx, const pcops_gather_args& a) {
  const int64_t count = a.batch * a.columns * a.neighbors;
  auto* out = static_cast<Real<T>*>(a.out);
  if (a.channels == 0) return fill_bytes(ctx, out, 0, count * sizeof *out);
  Shape shape{};
  const Plan plan = make_plan(ctx, a, true, &shape);
  Real<T>* partial = out;
  if (plan.slices > 1) PCOPS_SCRATCH(ctx, partial, plan.slices * count);
  PCOPS_TRY(launch(ctx, plan.staged ? multiply_columns<T, true> : multiply_columns<T, false>, shape,
                   a, plan, ctx->fault, partial));
  if (plan.slices == 1) return PCOPS_OK;
  return launch(ctx, add_slices<Real<T>>, {blocks_for(count, 256), 256}, partial,
                static_cast<int>(plan.slices), count, out);
}

}  // namespace

pcops_status interpolate(pcops_context* ctx, const pcops_gather_args& a) {
  return with_floating(ctx, a.dtype, [&](auto element) {
    using T = decltype(element);
    Shape shape{};
    const Plan plan = make_plan(ctx, a, false, &shape);
    return launch(ctx, plan.staged ? blend_columns<T, true> : blend_columns<T, false>, shape, a,
                  plan, ctx->fault, knob("I_CS", 0));
  });
}

extern "C" pcops_status pcops_gather_weight_backward_cuda(pcops_context* ctx,
                                                          const pcops_gather_args* a) {
  return with_floating(ctx, a->dtype,
                       [&](auto element) { return multiply<decltype(element)>(ctx, *a); });
}

}  // namespace pcops
