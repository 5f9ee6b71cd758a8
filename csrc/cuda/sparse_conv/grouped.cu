// Convolution in narrow groups, and its weight gradient. Such a layer has too few products for the
// tensor cores, and is bound by its gathers. A thread owns a pack of output channels.
#include "common/sparse_conv/table.h"
#include "cuda/base/runtime.cuh"
#include "pcops/grouped_conv.h"

namespace pcops {
namespace {

constexpr int kThreads = 256;

// Groups of kGroup inputs and as many outputs fill a pack, whose inputs are then the pack in the
// same place. For any other shape kGroup is 0, and a thread has one channel.
template <typename Element, int kGroupWidth>
struct Layout {
  using T = Element;
  static constexpr int kGroup = kGroupWidth, kInputs = kGroup == 0 ? 1 : kGroup;
  static constexpr int kPack = kGroup == 0 ? 1 : kGroup == 8 ? 8 : 16 / sizeof(T);
  using Stored = Pack<T, kPack>;
  using Sums = Pack<Real<T>, kPack>;

  // The `i`-th input of the group of the pack's channel `v`.
  __device__ static Real<T> input(const Stored& x, int v, int i) {
    return static_cast<Real<T>>(x.at[v / kInputs * kInputs + i]);
  }
};

__host__ __device__ int channels_of(const pcops_grouped_layer& layer) {
  return static_cast<int>(layer.groups * layer.width_out);
}

// The inputs of `pack` in the first row.
template <typename L>
__device__ const typename L::Stored* inputs_of(const pcops_grouped_layer& layer, int pack) {
  const int first =
      L::kGroup > 0 ? pack : pack / static_cast<int>(layer.width_out) * layer.width_in;
  return static_cast<const typename L::Stored*>(layer.feats) + first;
}

// Turns entries that are out of range into -1, after they have all been loaded.
template <int kCount>
__device__ void check_entries(const pcops_neighbor_table& map, int (&rows)[kCount],
                              pcops_fault_flag fault) {
  bool faulty = false;
#pragma unroll
  for (int& row : rows) {
    if (static_cast<unsigned>(row) < static_cast<unsigned>(map.rows_in)) continue;
    faulty |= row != -1;
    row = -1;
  }
  if (faulty) pcops_report(fault, PCOPS_FAULT_PAIR);
}

// Which of up to 32 offsets a row reads at. Most have no voxel, and are then never visited.
__device__ unsigned present_offsets(const int32_t* entries, int64_t pitch, int count) {
  unsigned mask = 0;
#pragma unroll 9
  for (int k = 0; k < count; k++, entries += pitch) mask |= unsigned{__ldg(entries) != -1} << k;
  return mask;
}

template <typename L>
__global__ void __launch_bounds__(kThreads, 4)
    convolve_packs(const __grid_constant__ pcops_grouped_conv_args a, pcops_fault_flag fault) {
  using T = typename L::T;
  using Stored = typename L::Stored;
  using Sums = typename L::Sums;
  constexpr int kBatch = L::kInputs > 2 ? 2 : 4;  // gathers in flight
  const pcops_neighbor_table& map = a.layer.map;
  const int packs = channels_of(a.layer) / L::kPack, offsets = static_cast<int>(map.offsets);
  const int width = L::kGroup > 0 ? L::kGroup : static_cast<int>(a.layer.width_in);
  const int pitch = static_cast<int>(a.layer.groups) * width / L::kPack;
  const int64_t index = thread_index(), o = index / packs;
  if (o >= map.rows_out) return;
  const int pack = static_cast<int>(index - o * packs);
  const Stored* feats = inputs_of<L>(a.layer, pack);
  Sums sums = {};
  for (int first = 0; first < offsets; first += 32) {
    const int32_t* entries = map.table + first * map.rows_out + o;
    for (unsigned left = present_offsets(entries, map.rows_out, min(offsets - first, 32));
         left != 0;) {
      int ks[kBatch], rows[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; b++, left &= left - 1) {
        ks[b] = __ffs(left) - 1;
        rows[b] = left != 0 ? __ldg(entries + ks[b] * map.rows_out) : -1;
      }
      check_entries(map, rows, fault);
      for (int step = 0; step < width; step += L::kInputs) {
        Stored x[kBatch] = {};
#pragma unroll
        for (int b = 0; b < kBatch; b++) {
          if (rows[b] >= 0) x[b] = feats[int64_t{rows[b]} * pitch + step];
        }
#pragma unroll
        for (int b = 0; b < kBatch; b++) {
          if (rows[b] < 0) continue;
          const Sums* weights = static_cast<const Sums*>(a.weight) +
                                (int64_t{first + ks[b]} * width + step) * packs + pack;
#pragma unroll
          for (int i = 0; i < L::kInputs; i++) {
            const Sums w = weights[i * packs];
#pragma unroll
            for (int v = 0; v < L::kPack; v++) {
              sums.at[v] = fma(L::input(x[b], v, i), w.at[v], sums.at[v]);
            }
          }
        }
      }
    }
  }
  const Sums bias = a.bias ? static_cast<const Sums*>(a.bias)[pack] : Sums{};
  Stored out = a.residual ? static_cast<const Stored*>(a.residual)[index] : Stored{};
#pragma unroll
  for (int v = 0; v < L::kPack; v++) {
    const Real<T> sum = sums.at[v] + bias.at[v] + static_cast<Real<T>>(out.at[v]);
    out.at[v] = static_cast<T>(a.relu && sum < 0 ? 0 : sum);
  }
  static_cast<Stored*>(a.out)[index] = out;
}

// A block sums one part of the rows (blockIdx.z) for some packs, at one offset. The offsets run
// fastest, so that their blocks find each other's rows in L2.
template <typename L>
__global__ void __launch_bounds__(kThreads)
    sum_part(const __grid_constant__ pcops_grouped_weight_grad_args a, typename L::Sums* partials,
             pcops_fault_flag fault) {
  using Stored = typename L::Stored;
  using Sums = typename L::Sums;
  constexpr int kBatch = L::kInputs > 2 ? 2 : 4;
  const pcops_neighbor_table& map = a.layer.map;
  const int packs = channels_of(a.layer) / L::kPack, width = static_cast<int>(a.layer.width_in);
  const int steps = width / L::kInputs, k = blockIdx.x / steps, step = blockIdx.x % steps;
  const int pack = blockIdx.y * blockDim.x + threadIdx.x;
  const int64_t pitch = a.layer.groups * width / L::kPack;
  const int64_t end = pack < packs ? map.rows_out * (blockIdx.z + 1) / gridDim.z : 0;
  const Stored* feats = inputs_of<L>(a.layer, pack) + step;
  const Stored* grads = static_cast<const Stored*>(a.grad_out) + pack;
  Sums sums[L::kInputs] = {};
  for (int64_t first = map.rows_out * blockIdx.z / gridDim.z + threadIdx.y; first < end;
       first += kBatch * blockDim.y) {
    int rows[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; b++) {
      const int64_t o = first + b * blockDim.y;
      rows[b] = o < end ? __ldg(map.table + k * map.rows_out + o) : -1;
    }
    check_entries(map, rows, fault);
    Stored x[kBatch], g[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; b++) {
      if (rows[b] >= 0)
        x[b] = feats[rows[b] * pitch], g[b] = grads[(first + b * blockDim.y) * packs];
    }
#pragma unroll
    for (int b = 0; b < kBatch; b++) {
      if (rows[b] < 0) continue;
#pragma unroll
      for (int i = 0; i < L::kInputs; i++) {
#pragma unroll
        for (int v = 0; v < L::kPack; v++) {
          const auto grad = static_cast<Real<typename L::T>>(g[b].at[v]);
          sums[i].at[v] = fma(L::input(x[b], v, i), grad, sums[i].at[v]);
        }
      }
    }
  }
  __shared__ Sums shared[kThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < L::kInputs; i++) {
    for (int half = kThreads / 2; half >= static_cast<int>(blockDim.x); half /= 2) {
      __syncthreads();
      if (thread >= half && thread < 2 * half) shared[thread] = sums[i];
      __syncthreads();
      if (thread >= half) continue;
#pragma unroll
      for (int v = 0; v < L::kPack; v++) sums[i].at[v] += shared[thread + half].at[v];
    }
    const int64_t line = (blockIdx.z * map.offsets + k) * width + step + i;
    if (threadIdx.y == 0 && pack < packs) partials[line * packs + pack] = sums[i];
  }
}

template <typename R>
__global__ void add_parts(const R* partials, int parts, int64_t size, R* grad_weight) {
  const int64_t index = thread_index();
  if (index >= size) return;
  R sum = 0;
#pragma unroll 8
  for (int part = 0; part < parts; part++) sum += partials[part * size + index];
  grad_weight[index] = sum;
}

// Calls `function` with the Layout of a layer whose arrays start at `addresses`.
template <typename Function>
pcops_status with_layout(pcops_context* ctx, const pcops_grouped_layer& layer,
                         std::initializer_list<const void*> addresses, Function function) {
  bool packed = layer.width_in == layer.width_out && channels_of(layer) % 8 == 0;
  for (const void* address : addresses) packed = packed && aligned(address, 32);
  return with_floating(ctx, layer.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!std::is_same_v<T, double>) {
      if (packed && layer.width_in == 1) return function(Layout<T, 1>{});
      if (packed && layer.width_in == 2) return function(Layout<T, 2>{});
      if (packed && layer.width_in == 4) return function(Layout<T, 4>{});
      if (packed && layer.width_in == 8) return function(Layout<T, 8>{});
    }
    return function(Layout<T, 0>{});
  });
}

template <typename L>
pcops_status sum_weight_gradient(pcops_context* ctx, const pcops_grouped_weight_grad_args& a) {
  using R = Real<typename L::T>;
  constexpr int64_t kBlocksPerMultiprocessor = 32, kLeastRows = 1024, kMostParts = 256;
  const pcops_neighbor_table& map = a.layer.map;
  const int packs = channels_of(a.layer) / L::kPack;
  unsigned across = 1;
  while (across < 32 && static_cast<int>(across) < packs) across *= 2;
  const int64_t lines = map.offsets * a.layer.width_in, size = lines * channels_of(a.layer);
  dim3 grid(blocks_for(lines, L::kInputs), blocks_for(packs, across));
  const int64_t wanted =
      kBlocksPerMultiprocessor * device_info(ctx).multiprocessors / grid.x / grid.y;
  grid.z = static_cast<unsigned>(
      pcops_clamp(pcops_min(wanted, map.rows_out / kLeastRows), 1, kMostParts));
  R* partials;
  PCOPS_TRY_ALLOCATE(ctx, partials, grid.z * size);
  PCOPS_TRY(launch(ctx, sum_part<L>, {grid, dim3(across, kThreads / across)}, a,
                   reinterpret_cast<typename L::Sums*>(partials), ctx->fault));
  return launch(ctx, add_parts<R>, over(size), partials, static_cast<int>(grid.z), size,
                static_cast<R*>(a.grad_weight));
}

}  // namespace

extern "C" pcops_status pcops_grouped_conv_cuda(pcops_context* ctx,
                                                const pcops_grouped_conv_args* a) {
  return with_layout(
      ctx, a->layer, {a->layer.feats, a->weight, a->bias, a->residual, a->out}, [&](auto layout) {
        using L = decltype(layout);
        const int64_t threads = a->layer.map.rows_out * (channels_of(a->layer) / L::kPack);
        return launch(ctx, convolve_packs<L>, {blocks_for(threads, kThreads), kThreads}, *a,
                      ctx->fault);
      });
}

extern "C" pcops_status pcops_grouped_weight_grad_cuda(pcops_context* ctx,
                                                       const pcops_grouped_weight_grad_args* a) {
  return with_layout(ctx, a->layer, {a->layer.feats, a->grad_out},
                     [&](auto layout) { return sum_weight_gradient<decltype(layout)>(ctx, *a); });
}

}  // namespace pcops
