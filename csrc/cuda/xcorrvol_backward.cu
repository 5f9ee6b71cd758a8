// The gradients of the correlation volume, by the sums of common/xcorrvol.h and with no atomics.
//
// A block keeps the sums of its left windows or pixels in registers while it steps through its
// disparities. Those of the right image slide through it, one column a step, and each is written
// to the block's trail as it leaves. A later kernel adds up the trails in a fixed order.
#include <algorithm>

#include "cuda/knob.h"
#include "cuda/xcorrvol.cuh"

namespace pcops::xcorr {
namespace {

constexpr int kFields = 2;

// The partial sums of one launch. A block leaves a line for each row of its tile and each side:
// entry t is the tile's last column minus t, less the block's first disparity on the right side.
struct Trails {
  Tiling tiling;
  int width, rows;  // of a tile, and of a plane
  bool by_column;   // rows are adjacent in memory, rather than entries
  bool wanted[2];

  __host__ __device__ int entries(int s) const { return width + s * tiling.chunk; }
  __host__ __device__ int64_t size(int s, int64_t planes) const {
    return wanted[s] ? planes * tiling.chunks * tiling.across * entries(s) * rows : 0;
  }
  __device__ int64_t at(int s, int64_t plane, int chunk, int tile, int y, int t) const {
    const int64_t block = (plane * tiling.chunks + chunk) * tiling.across + tile;
    return by_column ? (block * entries(s) + t) * rows + y : (block * rows + y) * entries(s) + t;
  }
  __device__ int64_t own(int s, int y, int t) const {
    return at(s, blockIdx.z, blockIdx.y, blockIdx.x % tiling.across, y, t);
  }

  // Calls `visit` with the place of each partial sum of (y, x).
  template <typename Visit>
  __device__ void for_each(int s, int disps, int64_t plane, int y, int x, Visit visit) const {
    for (int chunk = 0; chunk < tiling.chunks; chunk++) {
      const int d = chunk * tiling.chunk;
      const int first = x + s * d, last = x + s * (min(d + tiling.chunk, disps) - 1);
      for (int tile = max(first, 0) / width; tile < tiling.across && tile * width <= last; tile++) {
        visit(at(s, plane, chunk, tile, y, tile * width + width - 1 - first));
      }
    }
  }
};

// For each side, the sums over a window's pairs that give its offset and its slope.
template <typename R>
struct WindowSums {
  double* means[2];
  R* scores[2];
};

// Moves a sum to the next lane, and starts a new one in the first.
template <typename Sum>
__device__ __forceinline__ Sum slide(Sum sum) {
  sum = __shfl_up_sync(kFullWarp, sum, 1);
  return lane() > 0 ? sum : 0;
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    sum_over_pairs(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                   const WindowSums<Real<T>> out, const T* grad_volume) {
  using R = Real<T>;
  const Tiling& t = trails.tiling;
  double* tile = shared_memory<double>();
  const int x0 = blockIdx.x % t.across * kBreadth, y0 = blockIdx.x / t.across * t.length;
  const int x = x0 + lane(), y = y0 + run_start();
  const bool has_run = run_start() < t.length && y < p.height;
  const int first = blockIdx.y * t.chunk, count = min(t.chunk, p.disps - first);
  const int64_t plane = blockIdx.z, area = int64_t{p.height} * p.width;
  const int last_row = p.height - 1 - y;
  const T* grads =
      grad_volume + p.voxel((p.first + plane) / p.channels, first, y, min(x, p.width - 1));

  double means[2][kRun] = {};
  R scores[2][kRun] = {};
  const auto leave = [&](int s, int entry) {
    const int64_t at = trails.own(s, y, entry);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      __stcg(strided(out.means[s] + at, i, trails.entries(s)), means[s][i]);
      __stcg(strided(out.scores[s] + at, i, trails.entries(s)), scores[s][i]);
    }
  };
  for (int step = 0; step < count; step++, grads += area) {
    const int f = step & (t.fields - 1), d = first + step;
    if (has_run && step + kFields < count)
      prefetch(grads + kFields * area + min(lane() % kRun, last_row) * p.width);
    if (f == 0) fill_products<kFields>(tile, t, p, plane, y0, x0, d);
    if (!has_run) continue;
    T grad[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i++) grad[i] = __ldcs(strided(grads, min(i, last_row), p.width));
    Windows<R> left, right;
    left.load(p, 0, plane, y, x);
    right.load(p, 1, plane, y, x - d);
    R scaled[kRun], score[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      const R norms = left.norm[i] * right.norm[i];
      const R weight = over_norms(static_cast<R>(grad[i]), norms);
      scaled[i] = weight * norms;
      means[0][i] += weight * right.mean[i];
      means[1][i] = slide(means[1][i]) + weight * left.mean[i];
    }
    correlate(score, tile + f * t.field_size(), p, left, right, plane, y, x, d);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      scores[0][i] += scaled[i] * score[i];
      scores[1][i] = slide(scores[1][i]) + scaled[i] * score[i];
    }
    if (trails.wanted[1] && (lane() == 31 || step == count - 1)) leave(1, step + 31 - lane());
  }
  if (has_run && trails.wanted[0]) leave(0, 31 - lane());
}

// Each window's offset and slope, for the side and plane of blockIdx.y and z.
struct Terms {
  double2* sides[2];
};

template <typename R>
__global__ void __launch_bounds__(kThreads)
    finish_windows(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                   const __grid_constant__ WindowSums<R> sums,
                   const __grid_constant__ Terms terms) {
  const int s = blockIdx.y;
  const Side& side = p.sides[s];
  const int y = thread_index() / side.columns, x = thread_index() % side.columns - side.margin;
  if (!trails.wanted[s] || y >= p.height || x >= p.width) return;
  double means = 0, scores = 0;
  trails.for_each(s, p.disps, blockIdx.z, y, x, [&](int64_t i) {
    means += sums.means[s][i];
    scores += sums.scores[s][i];
  });
  const int64_t at = p.window(s, blockIdx.z, y, x);
  const double slope = xcorr_slope(scores, static_cast<const R*>(side.norm)[at]);
  terms.sides[s][at] = {slope * side.mean[at] - means, slope};
}

struct PixelSums {
  double* sides[2];
};

// Tiles lie the other way round here: kBreadth padded rows, one to a lane, by `length` columns.
template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    sum_over_holders(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                     const PixelSums out, const T* grad_volume) {
  using R = Real<T>;
  const Tiling& t = trails.tiling;
  // Right pixels pass from warp to warp through a ring of entries. Two warps reach an entry kRun
  // steps apart, and so with a barrier between them.
  double* ring = shared_memory<double>() + lane();
  double* tile = shared_memory<double>() + kMaxLength * 32;
  const auto ring_at = [&](int entry) -> double& { return ring[entry % kMaxLength * 32]; };
  for (int i = 0; i < kRun; i++) ring_at(run_start() + i) = 0;

  const int x0 = blockIdx.x % t.across * t.length, y0 = blockIdx.x / t.across * kBreadth;
  const int x = min(x0 + run_start(), p.width + p.block), y = y0 + lane(), row = min(y, p.rows - 1);
  const bool has_run = run_start() < t.length;
  const int first = blockIdx.y * t.chunk, count = min(t.chunk, p.disps - first);
  const int64_t plane = blockIdx.z, image = (p.first + plane) / p.channels;
  const int64_t area = int64_t{p.height} * p.width;
  const int last_entry = t.length - kRun - run_start();  // of the run's last column

  const auto weights_at = [&](int d, int line, int start) {
    const int column = x0 + line - (p.block - 1);
    int top = y0 + start - (p.block - 1);
    asm volatile("" : "+r"(top));  // or each row's clamp is hoisted, and spilled
    const int u = min(max(column, 0), p.width - 1);
    const R* left = static_cast<const R*>(p.sides[0].norm) + p.window(0, plane, 0, u);
    const R* right = static_cast<const R*>(p.sides[1].norm) + p.window(1, plane, 0, u - d);
    const T* grads = grad_volume + p.voxel(image, d, 0, u);
    const T* next = grads + (d + 1 < p.disps ? area : 0);
    if (d + 2 * kFields <= first + count) {
      const int ahead = min(top + p.block - 1 + lane() % kRun, p.height - 1);
      prefetch(strided(grads + (kFields + lane() / kRun % kFields) * area, ahead, p.width));
    }
    // Beyond the image, a window of the edge stands in, as if it were flat.
    return [=, &p](int j, double* sums) {
      const int v = min(max(top + j, 0), p.height - 1);
      const R norm = __ldg(strided(left, v, p.sides[0].columns));
      const R own = u == column && v == top + j ? norm : 0;
#pragma unroll
      for (int f = 0; f < kFields; f++) {
        const R grad = static_cast<R>(__ldg(strided(f ? next : grads, v, p.width)));
        sums[f] += over_norms(grad, own * __ldg(strided(right, v, p.sides[1].columns) - f));
      }
    };
  };

  double sums[2][kRun] = {};
  for (int step = 0; step < count; step++) {
    const int f = step & (t.fields - 1), d = first + step;
    if (f == 0) {
      fill_tile<kFields>(tile, t, p.block,
                         [&](int line, int start) { return weights_at(d, line, start); });
    }
    if (!has_run) continue;
    double weights[kRun];
    read_tile(weights, tile + f * t.field_size(), p.block);
    if (trails.wanted[0]) {
      const double* right = p.pixel(1, plane, row, x - d);
#pragma unroll
      for (int i = 0; i < kRun; i++) sums[0][i] += weights[i] * __ldg(strided(right, i, p.rows));
    }
    if (!trails.wanted[1]) continue;
    const double* left = p.pixel(0, plane, row, x);
#pragma unroll
    for (int i = kRun - 1; i >= 0; i--) {
      // Columns beyond the padding are copies too, and may be NaN, but no window holds them.
      const double pixel = x + i < p.width + p.block - 1 ? __ldg(strided(left, i, p.rows)) : 0;
      sums[1][i] = (i > 0 ? sums[1][i - 1] : 0) + weights[i] * pixel;
    }
    double& leaving = ring_at(last_entry + step);
    if (last_entry == 0) out.sides[1][trails.own(1, y, step)] = leaving + sums[1][kRun - 1];
    leaving = last_entry == 0 ? 0 : leaving + sums[1][kRun - 1];
  }

  __syncthreads();
  if (!has_run) return;
  const int64_t ends[2] = {trails.own(0, y, last_entry), trails.own(1, y, last_entry + count - 1)};
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    const int back = kRun - 1 - i;
    if (trails.wanted[0]) out.sides[0][ends[0] + back * trails.rows] = sums[0][i];
    if (!trails.wanted[1] || last_entry + back == 0) continue;
    out.sides[1][ends[1] + back * trails.rows] =
        ring_at(last_entry + back + count - 1) + (back > 0 ? sums[1][i] : 0);
  }
}

// Writes each padded pixel's gradient over the side's means, which have served their purpose.
__global__ void __launch_bounds__(kThreads)
    finish_pixels(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                  const Tiling t, const __grid_constant__ PixelSums sums,
                  const __grid_constant__ Terms terms) {
  const int s = blockIdx.y, end = p.width + p.block - 1;
  const Side& side = p.sides[s];
  const int x0 = blockIdx.x % t.across * t.length - side.margin,
            y0 = blockIdx.x / t.across * kBreadth;
  if (!trails.wanted[s] || x0 >= end) return;
  const int64_t plane = blockIdx.z;
  double* tile = shared_memory<double>();
  const int x = x0 + run_start(), y = y0 + lane();
  const bool has_run = run_start() < t.length && y < p.rows;

  double grads[kRun] = {};
#pragma unroll 1
  for (int part = 0; part < 2; part++) {
    fill_tile<1>(tile, t, p.block, [&](int line, int start) {
      const int u = x0 + line - (p.block - 1), top = y0 + start - (p.block - 1);
      const double* column = &terms.sides[s][p.window(s, plane, top, u)].x + part;
      return [=, &p, &side](int j, double* sum) {
        const bool inside = u >= -side.margin && u < p.width && top + j >= 0 && top + j < p.height;
        *sum += inside ? __ldg(column + int64_t{j} * 2 * side.columns) : 0;
      };
    });
    if (!has_run) continue;
    double held[kRun];
    read_tile(held, tile, p.block);
#pragma unroll
    for (int i = 0; i < kRun; i++)
      grads[i] += part ? -held[i] * *p.pixel(s, plane, y, min(x + i, end)) : held[i];
  }
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    if (!has_run || x + i >= end) break;
    trails.for_each(s, p.disps, plane, y, x + i,
                    [&](int64_t at) { grads[i] += sums.sides[s][at]; });
    side.mean[p.window(s, plane, y, x + i)] = grads[i];
  }
}

// Gives each pixel the gradient of all its copies. Those at the ends of a row have many, so the
// warp adds them up together.
__global__ void __launch_bounds__(kThreads)
    fold_padding(const __grid_constant__ Planes p, const __grid_constant__ pcops_xcorrvol_args a) {
  const int s = blockIdx.y;
  if (!a.grads[s]) return;
  const Side& side = p.sides[s];
  const double* plane = side.mean + p.window(s, blockIdx.z, 0, -side.margin);
  const auto sum_copies = [&](int y, int x, int first, int stride) {
    const xcorr_copies down = copies_of(y, p.height, p.block, 0);
    const xcorr_copies along = copies_of(x, p.width, p.block, side.margin);
    double sum = 0;
    for (int64_t u = along.begin + first; u < along.end; u += stride) {
#pragma unroll 4
      for (int64_t v = down.begin; v < down.end; v++) sum += plane[v * side.columns + u];
    }
    return sum;
  };
  const int64_t area = int64_t{p.height} * p.width, i = thread_index();
  const int y = i / p.width, x = i - int64_t{y} * p.width;
  const bool at_end = i < area && (x == 0 || x == p.width - 1);
  double sum = i < area && !at_end ? sum_copies(y, x, 0, 1) : 0;
  for (unsigned ends = __ballot_sync(kFullWarp, at_end); ends != 0; ends &= ends - 1) {
    const int owner = __ffs(ends) - 1;
    double part =
        sum_copies(__shfl_sync(kFullWarp, y, owner), __shfl_sync(kFullWarp, x, owner), lane(), 32);
    for (int step = 16; step > 0; step /= 2) part += __shfl_xor_sync(kFullWarp, part, step);
    if (lane() == owner) sum = part;
  }
  if (i < area) store_element(a.grads[s], a.dtype, (p.first + blockIdx.z) * area + i, sum);
}

constexpr size_t kRingBytes = sizeof(double) * kMaxLength * 32;

Trails plan_trails(const pcops_context* ctx, const pcops_xcorrvol_args& a, int64_t planes,
                   bool of_pixels) {
  Trails trails = {plan_tiles(ctx, a.block, kFields, of_pixels ? kRingBytes : 0)};
  Tiling& t = trails.tiling;
  const int padding = of_pixels ? a.block - 1 : 0, tile_rows = of_pixels ? kBreadth : t.length;
  trails.width = of_pixels ? t.length : kBreadth;
  t.across = pcops_ceil_div(a.width + padding, trails.width);
  t.down = pcops_ceil_div(a.height + padding, tile_rows);
  split_disparities(ctx, t, a.disps, planes, knob(of_pixels ? "TB" : "GB", 5));
  trails.rows = t.down * tile_rows;
  trails.by_column = of_pixels;
  for (int s = 0; s < 2; s++) trails.wanted[s] = a.grads[s] != nullptr;
  return trails;
}

template <typename T>
struct Backward {
  using R = Real<T>;
  Planes p;
  Trails windows, pixels;
  WindowSums<R> window_sums;
  PixelSums pixel_sums;
  Terms terms;

  // The windows' trails are used up before the pixels' are written, so the two share memory.
  pcops_status allocate(pcops_context* ctx, pcops_dtype dtype, int64_t planes) {
    PCOPS_TRY(allocate_planes(ctx, p, planes, dtype));
    for (int s = 0; s < 2; s++) {
      if (!windows.wanted[s]) continue;
      const int64_t count = windows.size(s, planes), size = planes * p.rows * p.sides[s].columns;
      const int64_t trail =
          std::max<int64_t>(count + count * sizeof(R) / 8, pixels.size(s, planes));
      PCOPS_SCRATCH(ctx, terms.sides[s], size + pcops_ceil_div(trail, 2));
      pixel_sums.sides[s] = window_sums.means[s] = reinterpret_cast<double*>(terms.sides[s] + size);
      window_sums.scores[s] = reinterpret_cast<R*>(window_sums.means[s] + count);
    }
    return PCOPS_OK;
  }

  pcops_status run(pcops_context* ctx, const pcops_xcorrvol_args& a, unsigned planes) const {
    const auto* grad_volume = static_cast<const T*>(a.volume);
    const auto tiles = [&](const Tiling& t, size_t more) {
      return Shape{dim3(t.across * t.down, t.chunks, planes), kThreads, t.shared_bytes() + more};
    };
    const auto rows_of = [&](int64_t columns) {
      return Shape{dim3(blocks_for(p.height * columns, kThreads), 2, planes), kThreads};
    };
    Tiling t = pixels.tiling;
    t.fields = 1;
    t.across = pcops_ceil_div(p.sides[1].margin + p.width + p.block - 1, t.length);
    const Shape padded = {dim3(t.across * t.down, 2, planes), kThreads, t.shared_bytes()};

    PCOPS_TRY(prepare_planes(ctx, a, p, planes));
    PCOPS_TRY(launch(ctx, sum_over_pairs<T>, tiles(windows.tiling, 0), p, windows, window_sums,
                     grad_volume));
    PCOPS_TRY(launch(ctx, finish_windows<R>, rows_of(p.sides[1].columns), p, windows, window_sums,
                     terms));
    PCOPS_TRY(launch(ctx, sum_over_holders<T>, tiles(pixels.tiling, kRingBytes), p, pixels,
                     pixel_sums, grad_volume));
    PCOPS_TRY(launch(ctx, finish_pixels, padded, p, pixels, t, pixel_sums, terms));
    return launch(ctx, fold_padding, rows_of(p.width), p, a);
  }
};

}  // namespace

extern "C" pcops_status pcops_xcorrvol_backward_cuda(pcops_context* ctx,
                                                     const pcops_xcorrvol_args* a) {
  const int64_t total = a->batch * a->channels;
  if (a->disps == 0) {
    for (void* grad : a->grads) {
      if (grad)
        PCOPS_TRY(
            fill_bytes(ctx, grad, 0, total * a->height * a->width * pcops_dtype_size(a->dtype)));
    }
    return PCOPS_OK;
  }
  return with_floating(ctx, a->dtype, [&](auto element) {
    const Planes p = plan_planes(*a);
    const int64_t group = xcorr_group(total, int64_t{p.rows} * p.sides[1].columns);
    Backward<decltype(element)> b = {p, plan_trails(ctx, *a, group, false),
                                     plan_trails(ctx, *a, group, true)};
    PCOPS_TRY(b.allocate(ctx, a->dtype, group));
    for (; b.p.first < total; b.p.first += group)
      PCOPS_TRY(b.run(ctx, *a, std::min(group, total - b.p.first)));
    return PCOPS_OK;
  });
}

}  // namespace pcops::xcorr
