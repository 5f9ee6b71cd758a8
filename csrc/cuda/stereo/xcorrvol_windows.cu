// The first half of the correlation volume's backward pass: each window's offset and slope.
#include "cuda/stereo/xcorrvol_backward.cuh"

namespace pcops::xcorr {
namespace {

// For each side, the sums over a window's pairs that give its offset and its slope.
template <typename R>
struct WindowSums {
  double* levels[2];
  R* scores[2];
};

// Moves a sum to the next lane, and from the last to the first.
template <typename Sum>
__device__ __forceinline__ Sum slide(Sum sum) {
  return from_lane(sum, lane_index() + 31);
}

template <typename Sum>
__device__ __forceinline__ void store_run(Sum* to, const Sum (&run)[kRun]) {
  constexpr int kEach = 16 / sizeof(Sum);
#pragma unroll
  for (int i = 0; i < kRun; i += kEach) {
    Pack<Sum> pack;
#pragma unroll
    for (int j = 0; j < kEach; j++) pack.at[j] = run[i + j];
    *reinterpret_cast<Pack<Sum>*>(to + i) = pack;
  }
}

template <typename T, typename W>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    sum_over_pairs(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                   const WindowSums<Real<T>> out, const T* grad_volume) {
  using R = Real<T>;
  const Tiling& t = trails.tiling;
  W* tile = shared_memory<W>();
  const int x0 = blockIdx.x % t.across * kBreadth, y0 = blockIdx.x / t.across * t.length;
  const int x = x0 + lane_index(), y = y0 + run_start();
  const bool has_run = run_start() < t.length && y < p.height;
  const int first = blockIdx.y * t.chunk, count = min(t.chunk, p.disps - first);
  const int64_t plane = blockIdx.z, area = int64_t{p.height} * p.width;
  const int last_row = p.height - 1 - y;
  const T* grads =
      grad_volume + p.voxel((p.first + plane) / p.channels, first, y, min(x, p.width - 1));

  W levels[2][kRun] = {};
  R scores[2][kRun] = {};
  int64_t trail = trails.own(1, y, 31 - lane_index());
  const auto leave = [&](int s, int64_t at) {
    store_run(reinterpret_cast<W*>(out.levels[s]) + at, levels[s]);
    store_run(out.scores[s] + at, scores[s]);
  };
  for (int step = 0; step < count; step++, grads += area, trail += trails.rows) {
    const int f = step & (t.fields - 1), d = first + step;
    if (has_run && step + kFields < count)
      prefetch(grads + kFields * area + min(lane_index() % kRun, last_row) * p.width);
    if (f == 0) fill_products<kFields, 2>(tile, t, p, plane, y0, x0, d);
    if (!has_run) continue;
    T grad[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i++) grad[i] = i <= last_row ? __ldcs(grads + i * p.width) : T{};
    const Windows<R, W> left(p, 0, plane, y, x), right(p, 1, plane, y, x - d);
    // The windows are used up before the tile is read, for there are no registers to hold both.
    W products[kRun];
    R portions[kRun], dots[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      const R norms = fabs(left.norm[i] * right.norm[i]);
      const R weight = over_norms(static_cast<R>(grad[i]), norms);
      portions[i] = weight * (norms * reciprocal(norms + R(XCORR_EPS)));
      products[i] = wide_product(left.level[i], right.level[i]);
      levels[0][i] = multiply_add(right.level[i], weight, levels[0][i]);
      levels[1][i] = multiply_add(left.level[i], weight, slide(levels[1][i]));
    }
    centre(dots, tile + f * t.field_size(), p, products, left.any_faint() | right.any_faint(),
           plane, y, x, d);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      scores[0][i] += portions[i] * dots[i];
      scores[1][i] = slide(scores[1][i]) + portions[i] * dots[i];
    }
    if (trails.wanted[1] && (lane_index() == 31 || step == count - 1)) {
      leave(1, trail);
#pragma unroll
      for (int i = 0; i < kRun; i++) levels[1][i] = {}, scores[1][i] = 0;
    }
  }
  if (has_run && trails.wanted[0]) leave(0, trails.own(0, y, 31 - lane_index()));
}

// blockIdx.y is the side, and z the plane.
template <typename R>
__global__ void __launch_bounds__(kThreads)
    finish_windows(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                   const __grid_constant__ WindowSums<R> sums,
                   const __grid_constant__ Terms terms) {
  const int s = blockIdx.y;
  const Side& side = p.sides[s];
  // The trails run down the columns and the windows along the rows, so a warp takes some of each.
  const int64_t run = thread_index() / kRun;
  const int y = run / side.columns * kRun + threadIdx.x % kRun;
  const int x = run % side.columns - side.margin;
  if (!trails.wanted[s] || y >= p.height || x >= p.width) return;
  const int64_t at = p.window(s, blockIdx.z, y, x);
  const double level = p.value(side.level[at]), norm = p.norms<R>(s)[at];
  double levels = 0, scores = 0;
  trails.for_each<1>(s, p.disps, blockIdx.z, y, x, [&](int, int64_t i) {
    levels += p.value(__ldg(sums.levels[s] + i));
    scores += __ldg(sums.scores[s] + i);
  });
  const double slope = xcorr_slope(scores, norm);
  terms.sides[s][at] = {(slope * level - levels) / p.block, slope};
}

}  // namespace

pcops_status differentiate_windows(pcops_context* ctx, const pcops_xcorrvol_args& a,
                                   const Backward& b, unsigned planes) {
  return with_types(ctx, a.dtype, b.p, [&](auto element, auto wide) {
    using T = decltype(element);
    WindowSums<Real<T>> sums;
    for (int s = 0; s < 2; s++) {
      sums.levels[s] = b.sums.sides[s];
      sums.scores[s] = reinterpret_cast<Real<T>*>(sums.levels[s] + b.windows.size(s, planes));
    }
    PCOPS_TRY(launch(ctx, sum_over_pairs<T, decltype(wide)>,
                     over_tiles(b.windows.tiling, planes, 0), b.p, b.windows, sums,
                     static_cast<const T*>(a.volume)));
    const int64_t windows = pcops_round_up(a.height, kRun) * b.p.sides[1].columns;
    const dim3 grid(blocks_for(windows, kThreads), 2, planes);
    return launch(ctx, finish_windows<Real<T>>, {grid, kThreads}, b.p, b.windows, sums, b.terms);
  });
}

}  // namespace pcops::xcorr
