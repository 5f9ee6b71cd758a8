// Separable window sums through global memory: down the columns into a transposed image, and then
// down the columns of that. The cost grows with the window's side, and at most with the image's.
#include "cuda/stereo/photometric_lines.cuh"

#include "common/stereo/photometric.h"

namespace pcops {
namespace {

using Args = pcops_photometric_args;

constexpr int kRun = 8;  // adjacent windows of one thread, which share most of their terms

// Sums `get(j)` over the windows of pixels `first` to `first + kRun - 1` on a line of `size`, or in
// the backward pass over the windows that read those pixels.
template <typename R, typename Get>
__device__ void sum_line(R (&sums)[kRun], int first, int size, int block, bool backward, Get get) {
  const int before = backward ? (block - 1) / 2 : block / 2, after = block - 1 - before;
  // Terms from `low` to `high` count once in every sum. The ends of a line are read repeatedly.
  const bool at_end = first == 0 || first + kRun >= size;
  const int low = max(first + kRun - 1 - before, 1);
  const int high = backward && at_end ? 0 : min(first + after, size - 2);
  R shared = 0;
#pragma unroll 8
  for (int j = low; j <= high; j++) shared += get(j);
  for (R& sum : sums) sum = shared;
  for (int j = max(first - before, 0); j < min(first + kRun + after, size); j++) {
    if (j == low && low <= high) {
      j = high;
      continue;
    }
    const R term = get(j);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      const int times =
          backward ? times_read(j, first + i, size, block) : times_read(first + i, j, size, block);
      if (times > 0) sums[i] += times * term;
    }
  }
}

// Calls `visit(image, line, first)` for each run on each of `lines` lines of `size`, lines fastest.
template <typename Visit>
__device__ void each_run(int64_t batch, int64_t lines, int64_t size, Visit visit) {
  const int64_t runs = pcops_ceil_div(size, kRun);
  for (int64_t i = thread_index(); i < batch * runs * lines; i += thread_count()) {
    visit(i / lines / runs, i % lines, static_cast<int>(i / lines % runs * kRun));
  }
}

template <typename T>
__device__ Real<T> gap_at(const Args& a, int64_t i) {
  return Real<T>(static_cast<const T*>(a.images[0])[i]) -
         Real<T>(static_cast<const T*>(a.images[1])[i]);
}

// Each pixel's penalty over all channels, or its upstream gradient.
template <typename T>
__global__ void load_terms(const Args a, bool backward, Real<T>* terms) {
  const int64_t area = a.height * a.width;
  for (int64_t i = thread_index(); i < a.batch * area; i += thread_count()) {
    Real<T> sum = backward ? Real<T>(static_cast<const T*>(a.loss)[i]) : 0;
    for (int64_t c = 0; c < a.channels && !backward; c++) {
      sum +=
          penalty(is_squared(a.kind), gap_at<T>(a, (i / area * a.channels + c) * area + i % area));
    }
    terms[i] = sum;
  }
}

// From (batch, size, lines) to (batch, lines, size).
template <typename R>
__global__ void sum_columns(const Args a, bool backward, int size, int lines,
                            const R* __restrict__ from, R* __restrict__ to) {
  each_run(a.batch, lines, size, [&](int64_t image, int64_t line, int first) {
    const R* column = from + image * size * lines + line;
    R sums[kRun];
    sum_line(sums, first, size, static_cast<int>(a.block), backward,
             [&](int64_t j) { return column[j * lines]; });
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      if (first + i < size) to[(image * lines + line) * size + first + i] = sums[i];
    }
  });
}

template <typename T>
__global__ void store_results(const Args a, bool backward, const Real<T>* sums, Real<T> scale) {
  const int64_t area = a.height * a.width;
  for (int64_t i = thread_index(); i < a.batch * area; i += thread_count()) {
    if (!backward) static_cast<T*>(a.loss)[i] = static_cast<T>(sums[i] * scale);
    for (int64_t c = 0; c < a.channels && backward; c++) {
      const int64_t at = (i / area * a.channels + c) * area + i % area;
      const Real<T> grad = penalty_slope(is_squared(a.kind), gap_at<T>(a, at)) * sums[i] * scale;
      if (a.grads[0]) static_cast<T*>(a.grads[0])[at] = static_cast<T>(grad);
      if (a.grads[1]) static_cast<T*>(a.grads[1])[at] = static_cast<T>(-grad);
    }
  }
}

}  // namespace

pcops_status box_loss_by_lines(pcops_context* ctx, const Args& a, bool backward) {
  return with_floating(ctx, a.dtype, [&](auto element) {
    using T = decltype(element);
    using R = Real<T>;
    const int64_t pixels = a.batch * a.height * a.width;
    const int h = static_cast<int>(a.height), w = static_cast<int>(a.width);
    R* sums = nullptr;
    PCOPS_TRY_ALLOCATE(ctx, sums, 2 * pixels);
    PCOPS_TRY(launch(ctx, load_terms<T>, over(pixels), a, backward, sums));
    PCOPS_TRY(
        launch(ctx, sum_columns<R>, over(pixels / kRun), a, backward, h, w, sums, sums + pixels));
    PCOPS_TRY(
        launch(ctx, sum_columns<R>, over(pixels / kRun), a, backward, w, h, sums + pixels, sums));
    const R scale = backward ? gradient_scale(&a) : loss_scale(&a);
    return launch(ctx, store_results<T>, over(pixels), a, backward, sums, scale);
  });
}

}  // namespace pcops
