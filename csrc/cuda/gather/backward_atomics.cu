// The features' gradient by atomic additions.
//
// The L2 cache performs about as many atomic additions to a whole sector as to one word of it, so
// sums are kept interleaved, and turned into rows at the end. That also keeps half types' sums
// wide.
#include "cuda/gather/backward.cuh"

namespace pcops::scatter {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = kAtomicWidth;

// A thread loads one entry in kWidth channels. It then adds one channel of kWidth entries, summing
// first those that follow one another to the same point, as a padded ball's do.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    add_atomically(const pcops_gather_args a, Real<T>* sums, const pcops_fault_flag fault) {
  using R = Real<T>;
  __shared__ R terms[kWidth][kThreads + 1];
  __shared__ Pack<int, kWidth> targets[kThreads / kWidth];
  const int64_t per_cloud = a.columns * a.neighbors, entry = thread_index();
  const uint32_t column = static_cast<uint32_t>(entry) / static_cast<uint32_t>(a.neighbors);
  const int group = threadIdx.x / kWidth, member = threadIdx.x % kWidth;
  each_slab<kWidth>(a.batch, a.channels, [&](const Slab& slab) {
    Pack<T, kWidth> grad = {};
    R weight = 1;
    int64_t index = -1;
    if (entry < per_cloud) {
      grad = read_column<kWidth>(static_cast<const T*>(a.grad) + slab.row * a.columns + column,
                                 a.columns, slab.channels);
      if (a.weight != nullptr) weight = static_cast<const R*>(a.weight)[slab.b * per_cloud + entry];
      index = pcops_index_at(a.idx, slab.b * per_cloud + entry);
    }
    __syncwarp();
    targets[group].at[member] = static_cast<int>(pcops_checked_index(index, a.points, fault));
#pragma unroll
    for (int c = 0; c < kWidth; c++) terms[c][threadIdx.x] = weight * R(grad.at[c]);
    __syncwarp();

    const Pack<int, kWidth> to = targets[group];
    R* channel = sums + slab.number * a.points * kWidth + member;
    R sum = 0;
#pragma unroll
    for (int j = 0; j < kWidth; j++) {
      sum += terms[member][group * kWidth + j];
      if (j + 1 < kWidth && to.at[(j + 1) % kWidth] == to.at[j]) continue;
      if (to.at[j] >= 0 && member < slab.channels)
        atomicAdd(channel + int64_t{to.at[j]} * kWidth, sum);
      sum = 0;
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    write_rows(const pcops_gather_args a, const Pack<Real<T>, kWidth>* __restrict__ sums) {
  const int64_t n = thread_index();
  if (n >= a.points) return;
  each_slab<kWidth>(a.batch, a.channels, [&](const Slab& slab) {
    const Pack<Real<T>, kWidth> sum = sums[slab.number * a.points + n];
    T* out = static_cast<T*>(a.out) + slab.row * a.points + n;
#pragma unroll
    for (int c = 0; c < kWidth; c++, out += a.points) {
      if (c >= slab.channels) break;
      store_streaming(out, T(a.accumulate ? sum.at[c] + Real<T>(*out) : sum.at[c]));
    }
  });
}

template <typename R>
__global__ void __launch_bounds__(kThreads)
    add_in_place(const pcops_gather_args a, const pcops_fault_flag fault) {
  const int64_t m = thread_index();
  if (m >= a.columns) return;
  each_slab<1>(a.batch, a.channels, [&](const Slab& slab) {
    const R term = __ldcs(static_cast<const R*>(a.grad) + slab.row * a.columns + m);
    const int64_t at =
        pcops_checked_index(pcops_index_at(a.idx, slab.b * a.columns + m), a.points, fault);
    if (at >= 0) atomicAdd(static_cast<R*>(a.out) + slab.row * a.points + at, term);
  });
}

}  // namespace

pcops_status in_place(pcops_context* ctx, const pcops_gather_args& a) {
  const size_t bytes = a.batch * a.channels * a.points * pcops_dtype_size(a.dtype);
  if (!a.accumulate) PCOPS_TRY(fill_bytes(ctx, a.out, 0, bytes));
  const dim3 grid = slab_grid(blocks_for(a.columns, kThreads), a.batch, a.channels, 1);
  return with_real(ctx, a.dtype, [&](auto real) {
    return launch(ctx, add_in_place<decltype(real)>, {grid, kThreads}, a, ctx->fault);
  });
}

pcops_status by_atomics(pcops_context* ctx, const pcops_gather_args& a) {
  return with_floating(ctx, a.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t count = a.batch * pcops_ceil_div(a.channels, kWidth) * a.points;
    Pack<Real<T>, kWidth>* sums = nullptr;
    PCOPS_TRY_ALLOCATE(ctx, sums, count);
    PCOPS_TRY(fill_bytes(ctx, sums, 0, count * sizeof *sums));
    const auto shape = [&](int64_t per_slab) {
      return Shape{slab_grid(blocks_for(per_slab, kThreads), a.batch, a.channels, kWidth),
                   kThreads};
    };
    PCOPS_TRY(launch(ctx, add_atomically<T>, shape(a.columns * a.neighbors), a,
                     reinterpret_cast<Real<T>*>(sums), ctx->fault));
    return launch(ctx, write_rows<T>, shape(a.points), a, sums);
  });
}

}  // namespace pcops::scatter
