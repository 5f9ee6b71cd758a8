// Interpolation and the gradient of its weights. Both read several channels at each index, so rows
// are staged transposed: one 16-byte read then fetches a point's value in a whole pack of channels.
#include "cuda/gather.cuh"

namespace pcops {
namespace {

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

  __host__ __device__ int64_t tasks(const pcops_gather_args& a) const { return a.batch * slices * spans.count; }
};

struct Task {
  int64_t b, slice;
  unsigned first, end;

  __device__ Task(const pcops_gather_args& a, const Plan& plan, int64_t number) {
    const int64_t tile = number / plan.spans.count;
    b = tile / plan.slices;
    slice = tile - b * plan.slices;
    first = static_cast<unsigned>((number - tile * plan.spans.count) * plan.spans.length);
    end = static_cast<unsigned>(pcops_min(first + plan.spans.length, a.columns));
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

// Up to kInFlight neighbours of one column, on their way from memory.
template <typename R, bool kWeighted>
struct Neighbors {
  LoadedIndex idx[kInFlight];
  R weights[kInFlight] = {};

  __device__ __forceinline__ Neighbors(const pcops_gather_args& a, int64_t entry, int count) {
#pragma unroll
    for (int j = 0; j < kInFlight; j++) {
      if (j >= count) break;
      idx[j].load(a.idx, entry + j);
      if (kWeighted) weights[j] = __ldg(static_cast<const R*>(a.weight) + entry + j);
    }
  }
};

// A column's first neighbours are loaded while the column before it is summed.
template <typename T, bool kStaged>
__global__ void __launch_bounds__(kMaxThreads)
    blend_columns(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault) {
  using R = Real<T>;
  const auto k = static_cast<int>(a.neighbors);
  bool bad = false;
  for (int64_t number = blockIdx.x; number < plan.tasks(a); number += gridDim.x) {
    const Task task(a, plan, number);
    const Tile<T, kStaged> tile(a, plan, task.b, task.slice * plan.width);
    unsigned m = task.first + threadIdx.x;
    int64_t entry = (task.b * a.columns + m) * k;
    const int64_t step = int64_t{blockDim.x} * k;
    Neighbors<R, true> next(a, entry, m < task.end ? k : 0);
    for (; m < task.end; m += blockDim.x, entry += step) {
      Neighbors<R, true> now = next;
      next = {a, entry + step, m + blockDim.x < task.end ? k : 0};
      R sums[kPlanes * kPack<T>] = {};
#pragma unroll 1
      for (int left = k;;) {
#pragma unroll
        for (int j = 0; j < kInFlight; j++) {
          const int at = now.idx[j].checked(a.idx, tile.points, bad);
#pragma unroll
          for (int plane = 0; plane < kPlanes; plane++) {
            if (at < 0 || !tile.has(plane)) continue;
            const Pack<T> values = tile.at(plane, at);
            R* sum = sums + plane * kPack<T>;
#pragma unroll
            for (int c = 0; c < kPack<T>; c++) sum[c] = fma(now.weights[j], R(values.at[c]), sum[c]);
          }
        }
        if ((left -= kInFlight) <= 0) break;
        now = {a, entry + k - left, left};
      }
      T* out = static_cast<T*>(a.out) + tile.row * a.columns + m;
#pragma unroll
      for (int c = 0; c < kPlanes * kPack<T>; c++, out += a.columns) {
        if (c < tile.channels) store_streaming(out, T(sums[c]));
      }
    }
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
}

// Sums over one slice of the channels into `partial`, which is (slices, batch, columns, neighbors).
template <typename T, bool kStaged>
__global__ void __launch_bounds__(kMaxThreads)
    multiply_columns(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault,
                     Real<T>* partial) {
  using R = Real<T>;
  bool bad = false;
  for (int64_t number = blockIdx.x; number < plan.tasks(a); number += gridDim.x) {
    const Task task(a, plan, number);
    R* out = partial + task.slice * a.batch * a.columns * a.neighbors;
    const int64_t opening = task.slice * plan.width;
    for (int64_t channel = opening; channel < a.channels; channel += plan.slices * plan.width) {
      const Tile<T, kStaged> tile(a, plan, task.b, channel);
      for (unsigned m = task.first + threadIdx.x; m < task.end; m += blockDim.x) {
        const auto grad = read_column<kPlanes * kPack<T>>(
            static_cast<const T*>(a.grad) + tile.row * a.columns + m, a.columns, tile.channels);
        int64_t entry = (task.b * a.columns + m) * a.neighbors;
#pragma unroll 1
        for (auto left = static_cast<int>(a.neighbors); left > 0; left -= kInFlight) {
          const Neighbors<R, false> now(a, entry, left);
#pragma unroll
          for (int j = 0; j < kInFlight; j++, entry++) {
            if (j >= left) break;
            const int at = now.idx[j].checked(a.idx, tile.points, bad);
            R sum = 0;
#pragma unroll
            for (int plane = 0; plane < kPlanes; plane++) {
              if (at < 0 || !tile.has(plane)) continue;
              const Pack<T> values = tile.at(plane, at);
#pragma unroll
              for (int c = 0; c < kPack<T>; c++) {
                sum = fma(R(grad.at[plane * kPack<T> + c]), R(values.at[c]), sum);
              }
            }
            out[entry] = channel == opening ? sum : out[entry] + sum;
          }
        }
      }
    }
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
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
  const int threads = knob("I_THREADS", threads_for(device, shape->shared_bytes));
  const int64_t resident = resident_blocks(device, threads, shape->shared_bytes);
  plan.slices = pcops_ceil_div(a.channels, plan.width);
  if (few_slices)
    plan.slices = pcops_clamp(resident / a.batch, 1, pcops_min(plan.slices, kMaxSlices));
  plan.spans = plan.staged ? cut_columns(a.columns, a.batch * plan.slices, resident,
                                         a.points / pcops_max(a.neighbors, 1))
                           : Spans{pcops_ceil_div(a.columns, threads), threads};
  shape->grid = blocks_for(plan.tasks(a), 1);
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
                  plan, ctx->fault);
  });
}

extern "C" pcops_status pcops_gather_weight_backward_cuda(pcops_context* ctx,
                                                          const pcops_gather_args* a) {
  return with_floating(ctx, a->dtype,
                       [&](auto element) { return multiply<decltype(element)>(ctx, *a); });
}

}  // namespace pcops
