// Kernels for many small clouds. Their threads run through the whole batch, where the others give
// each cloud at least a block and would leave most of it idle.
#include "cuda/gather/flat.cuh"

#include "cuda/gather/gather.cuh"

namespace pcops::flat {
namespace {

constexpr int kChannels = 4;  // that share a thread's loads of the index
constexpr int kInFlight = 8;

// A thread makes one column in a few channels. Without weights it only moves the elements.
template <typename T>
__global__ void read_columns(const pcops_gather_args a, uint32_t slabs,
                             const pcops_fault_flag fault) {
  if (thread_index() >= a.batch * slabs * a.columns) return;
  const auto i = static_cast<uint32_t>(thread_index()), columns = static_cast<uint32_t>(a.columns);
  const uint32_t slab = i / columns, m = i % columns, b = slab / slabs,
                 first = slab % slabs * kChannels;
  const int64_t row = b * a.channels + first, entry = (b * a.columns + m) * a.neighbors;
  const auto channels = static_cast<int>(pcops_min(kChannels, a.channels - first));
  const auto* weights = static_cast<const Real<T>*>(a.weight);
  Pack<T, kChannels> values = {};
  Real<T> sums[kChannels] = {};
  for (int k = 0; k < a.neighbors; k++) {
    const int64_t at = pcops_checked_index(pcops_index_at(a.idx, entry + k), a.points, fault);
    if (at < 0) continue;
    values = read_column<kChannels>(static_cast<const T*>(a.features) + row * a.points + at,
                                    a.points, channels);
    if (weights == nullptr) break;
#pragma unroll
    for (int c = 0; c < kChannels; c++)
      sums[c] = fma(weights[entry + k], Real<T>(values.at[c]), sums[c]);
  }
#pragma unroll
  for (int c = 0; c < kChannels; c++) {
    if (c < channels)
      static_cast<T*>(a.out)[(row + c) * a.columns + m] =
          weights != nullptr ? T(sums[c]) : values.at[c];
  }
}

// A thread makes the gradient of one weight.
template <typename T>
__global__ void multiply_entries(const pcops_gather_args a, const pcops_fault_flag fault) {
  const int64_t entry = thread_index();
  if (entry >= a.batch * a.columns * a.neighbors) return;
  const uint32_t column = static_cast<uint32_t>(entry) / static_cast<uint32_t>(a.neighbors);
  const uint32_t b = column / static_cast<uint32_t>(a.columns);
  const int64_t at = pcops_checked_index(pcops_index_at(a.idx, entry), a.points, fault);
  const T* grad = static_cast<const T*>(a.grad) + b * (a.channels - 1) * a.columns + column;
  const T* features = static_cast<const T*>(a.features) + b * a.channels * a.points + at;
  Real<T> sum = 0;
#pragma unroll 4
  for (int64_t c = 0; c < (at < 0 ? 0 : a.channels); c++)
    sum = fma(Real<T>(grad[c * a.columns]), Real<T>(features[c * a.points]), sum);
  static_cast<Real<T>*>(a.out)[entry] = sum;
}

// A thread adds one channel's terms in their order, into its own row of shared memory.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    add_rows(const pcops_gather_args a, const pcops_fault_flag fault) {
  using R = Real<T>;
  extern __shared__ uint4 shared[];
  R* sums = reinterpret_cast<R*>(shared);
  const auto points = static_cast<int>(a.points), stride = static_cast<int>(row_stride(a));
  const int64_t first = int64_t{blockIdx.x} * kRowThreads, row = first + threadIdx.x;
  const auto rows = static_cast<int>(pcops_min(kRowThreads, a.batch * a.channels - first));
  T* out = static_cast<T*>(a.out) + first * points;
  for (int i = threadIdx.x; i < rows * points; i += kRowThreads)
    sums[i / points * stride + i % points] = a.accumulate ? R(out[i]) : 0;
  __syncthreads();
  const auto k = static_cast<uint32_t>(a.neighbors), entries = static_cast<uint32_t>(a.columns * k);
  const int64_t first_entry = row / a.channels * entries;
  const T* grad = static_cast<const T*>(a.grad) + row * a.columns;
  bool bad = false;
  for (uint32_t e = 0; e < (threadIdx.x < rows ? entries : 0); e += kInFlight) {
    LoadedIndex loaded[kInFlight];
    R terms[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; u++) {
      const uint32_t entry = min(e + u, entries - 1);
      loaded[u].load(a.idx, first_entry + entry);
      terms[u] = a.weight == nullptr
                     ? R(grad[entry])
                     : R(grad[entry / k]) * static_cast<const R*>(a.weight)[first_entry + entry];
    }
#pragma unroll
    for (int u = 0; u < kInFlight; u++) {
      const int at = loaded[u].checked(a.idx, points, bad);
      if (at >= 0 && e + u < entries) sums[threadIdx.x * stride + at] += terms[u];
    }
  }
  if (bad) pcops_report(fault, PCOPS_FAULT_INDEX);
  __syncthreads();
  for (int i = threadIdx.x; i < rows * points; i += kRowThreads)
    out[i] = T(sums[i / points * stride + i % points]);
}

}  // namespace

pcops_status read(pcops_context* ctx, const pcops_gather_args& a) {
  const int64_t slabs = pcops_ceil_div(a.channels, kChannels);
  return with_floating(ctx, a.dtype, [&](auto element) {
    return launch(ctx, read_columns<decltype(element)>, over(a.batch * slabs * a.columns), a, slabs,
                  ctx->fault);
  });
}

pcops_status multiply(pcops_context* ctx, const pcops_gather_args& a) {
  return with_floating(ctx, a.dtype, [&](auto element) {
    return launch(ctx, multiply_entries<decltype(element)>, over(a.batch * a.columns * a.neighbors),
                  a, ctx->fault);
  });
}

pcops_status add(pcops_context* ctx, const pcops_gather_args& a) {
  const Shape shape = {blocks_for(a.batch * a.channels, kRowThreads), kRowThreads,
                       static_cast<size_t>(shared_bytes(a))};
  return with_floating(ctx, a.dtype, [&](auto element) {
    return launch(ctx, add_rows<decltype(element)>, shape, a, ctx->fault);
  });
}

}  // namespace pcops::flat
