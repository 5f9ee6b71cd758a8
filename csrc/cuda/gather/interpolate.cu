// Interpolation and the gradient of its weights. Both read several channels at each index, so rows
// are staged transposed: one 16-byte read then fetches a point's value in a whole pack of channels.
#include "common/gather/kernels.h"
#include "cuda/gather/flat.cuh"
#include "cuda/gather/gather.cuh"

namespace pcops {
namespace {

constexpr int kPlanes = 2;    // packs of channels that share one read of the indices
constexpr int kInFlight = 3;  // neighbours whose indices are loaded together
constexpr int kMaxSlices = 32;

template <typename T>
constexpr int kPack = 16 / sizeof(T);

static_assert(kPlanes * kPack<float> == kSlab<float>, "an interleaved tile is one slab");

// A tile of feature rows. All threads of the block construct it together.
template <typename T, Source kSource>
struct Tile {
  int64_t row;
  int channels, points;
  const T* rows;

  __device__ Tile(const pcops_gather_args& a, const Plan& plan, int64_t b, int64_t channel)
      : row(b * a.channels + channel),
        channels(static_cast<int>(pcops_min(plan.width, a.channels - channel))),
        points(static_cast<int>(a.points)),
        rows(static_cast<const T*>(a.features) + row * a.points) {
    if constexpr (kSource == Source::kInterleaved) {
      const int64_t slab = b * pcops_ceil_div(a.channels, kSlab<T>) + channel / kSlab<T>;
      rows = static_cast<const T*>(a.features) + slab * points * kSlab<T>;
    }
    if constexpr (kSource != Source::kStaged) return;
    __syncthreads();
    for (int plane = 0; has(plane); plane++) stage(plane);
    __syncthreads();
  }

  __device__ bool has(int plane) const { return plane * kPack<T> < channels; }
  // Zeros for -1.
  __device__ Pack<T> at(int plane, int n) const {
    if constexpr (kSource == Source::kStaged) return table(plane)[n];
    if (n < 0) return {};
    if constexpr (kSource == Source::kInterleaved) {
      return reinterpret_cast<const Pack<T>*>(rows)[int64_t{n} * kPlanes + plane];
    }
    return read(plane, n);
  }

 private:
  __device__ Pack<T>* table(int plane) const {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<Pack<T>*>(shared) + plane * (points + 1) + 1;
  }
  // All of a round's loads come before its first store, or each would wait for the one before.
  __device__ void stage(int plane) const {
    constexpr int kRound = sizeof(T) == 2 ? 2 : 4;
    if (threadIdx.x == 0) table(plane)[-1] = {};
    for (int first = threadIdx.x; first < points; first += kRound * blockDim.x) {
      Pack<T> loaded[kRound];
#pragma unroll
      for (int i = 0; i < kRound; i++)
        loaded[i] = read(plane, min(first + i * blockDim.x, points - 1));
#pragma unroll
      for (int i = 0; i < kRound; i++) {
        if (first + i * blockDim.x < points) table(plane)[first + i * blockDim.x] = loaded[i];
      }
    }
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
template <typename T, Source kSource>
__global__ void __launch_bounds__(kMaxThreads)
    blend_columns(const pcops_gather_args a, const Plan plan, const pcops_fault_flag fault) {
  using R = Real<T>;
  const auto k = static_cast<int>(a.neighbors);
  bool bad = false;
  for (int64_t number = blockIdx.x; number < plan.tasks(a); number += gridDim.x) {
    const Task task(a, plan, number);
    unsigned m = task.first + threadIdx.x;
    int64_t entry = (task.b * a.columns + m) * k;
    const int64_t step = int64_t{blockDim.x} * k;
    Neighbors<R, true> next(a, entry, m < task.end ? k : 0);
    const Tile<T, kSource> tile(a, plan, task.b, task.slice * plan.width);
    for (; m < task.end; m += blockDim.x, entry += step) {
      Neighbors<R, true> now = next;
      next = {a, entry + step, m + blockDim.x < task.end ? k : 0};
      R sums[kPlanes * kPack<T>] = {};
#pragma unroll 1
      for (int left = k;;) {
        int at[kInFlight];
#pragma unroll
        for (int j = 0; j < kInFlight; j++) {
          at[j] = now.idx[j].checked(a.idx, tile.points, bad);
          if (at[j] < 0) now.weights[j] = 0;
        }
#pragma unroll
        for (int i = 0; i < kPlanes * kInFlight; i++) {
          // The halves of an interleaved sector are read together, while the cache still has it.
          constexpr bool kByPoint = kSource == Source::kInterleaved;
          const int plane = kByPoint ? i % kPlanes : i / kInFlight;
          const int j = kByPoint ? i / kPlanes : i % kInFlight;
          if (!kByPoint && plane > 0 && !tile.has(plane)) break;
          const Pack<T> values = tile.at(plane, at[j]);
          R* sum = sums + plane * kPack<T>;
#pragma unroll
          for (int c = 0; c < kPack<T>; c++) sum[c] = fma(now.weights[j], R(values.at[c]), sum[c]);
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

// Sums over the channel tiles `slice`, `slice + slices`, ... into `partial`, which is (slices,
// batch, columns, neighbors).
template <typename T, Source kSource>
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
      const Tile<T, kSource> tile(a, plan, task.b, channel);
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

struct Launch {
  pcops_gather_args args;  // whose features are those of `source`
  Source source;
  Plan plan;
  Shape shape;
};

// With `few_slices`, no more slices than it takes to fill the device; otherwise one for each tile.
pcops_status prepare(pcops_context* ctx, const pcops_gather_args& a, bool few_slices, Launch* l) {
  const DeviceInfo device = device_info(ctx);
  const int pack = 16 / pcops_dtype_size(a.dtype);
  const int64_t plane_bytes = 16 * (a.points + 1);
  const Source source = choose_source(a, device, CUDA_INTERPOLATE_DIRECT, plane_bytes);
  const bool staged = source == Source::kStaged;
  const bool both = !staged || (a.channels > pack && kPlanes * plane_bytes <= device.shared_bytes);
  const int planes = both ? kPlanes : 1;
  const size_t shared = staged ? planes * plane_bytes : 0;
  const unsigned threads = threads_for(device, shared);
  const int64_t resident = resident_blocks(device, threads, shared);

  Plan plan = {planes * pack, pcops_ceil_div(a.channels, planes * pack), {}};
  if (few_slices) {
    plan.slices = pcops_clamp(resident / a.batch, 1, pcops_min(plan.slices, kMaxSlices));
  }
  plan.spans = staged
                   ? cut_columns(a.columns, a.batch * plan.slices, resident, a.points / a.neighbors)
                   : Spans{pcops_ceil_div(a.columns, threads), threads};
  *l = {a, source, plan, {blocks_for(plan.tasks(a), 1), threads, shared}};
  if (source != Source::kInterleaved) return PCOPS_OK;
  return interleave(ctx, a.dtype, a.features, a.batch, a.channels, a.points, &l->args.features);
}

template <typename T>
pcops_status blend(pcops_context* ctx, const pcops_gather_args& a) {
  Launch l{};
  PCOPS_TRY(prepare(ctx, a, false, &l));
  if (l.source == Source::kFlat) return flat::read(ctx, a);
  const auto kernel = l.source == Source::kStaged   ? blend_columns<T, Source::kStaged>
                      : l.source == Source::kDirect ? blend_columns<T, Source::kDirect>
                                                    : blend_columns<T, Source::kInterleaved>;
  return launch(ctx, kernel, l.shape, l.args, l.plan, ctx->fault);
}

template <typename T>
pcops_status multiply(pcops_context* ctx, const pcops_gather_args& a) {
  const int64_t count = a.batch * a.columns * a.neighbors;
  auto* out = static_cast<Real<T>*>(a.out);
  if (a.channels == 0) return fill_bytes(ctx, out, 0, count * sizeof *out);
  Launch l{};
  PCOPS_TRY(prepare(ctx, a, true, &l));
  if (l.source == Source::kFlat) return flat::multiply(ctx, a);
  const auto kernel = l.source == Source::kStaged   ? multiply_columns<T, Source::kStaged>
                      : l.source == Source::kDirect ? multiply_columns<T, Source::kDirect>
                                                    : multiply_columns<T, Source::kInterleaved>;
  const auto slices = static_cast<int>(l.plan.slices);
  Real<T>* partial = out;
  if (slices > 1) PCOPS_TRY_ALLOCATE(ctx, partial, slices * count);
  PCOPS_TRY(launch(ctx, kernel, l.shape, l.args, l.plan, ctx->fault, partial));
  if (slices == 1) return PCOPS_OK;
  return launch(ctx, add_slices<Real<T>>, {blocks_for(count, 256), 256}, partial, slices, count,
                out);
}

}  // namespace

pcops_status interpolate(pcops_context* ctx, const pcops_gather_args& a) {
  return with_floating(ctx, a.dtype,
                       [&](auto element) { return blend<decltype(element)>(ctx, a); });
}

extern "C" pcops_status pcops_gather_weight_backward_cuda(pcops_context* ctx,
                                                          const pcops_gather_args* a) {
  return with_floating(ctx, a->dtype,
                       [&](auto element) { return multiply<decltype(element)>(ctx, *a); });
}

}  // namespace pcops
