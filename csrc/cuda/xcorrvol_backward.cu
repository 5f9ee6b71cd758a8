// The gradients of the correlation volume, by the sums of common/xcorrvol.h and with no atomics.
//
// A block keeps the sums of its left windows or pixels in registers while it steps through its
// disparities. Those of the right image slide through it, one column a step, and each is written
// to the block's trail as it leaves. A later kernel adds up the trails in a fixed order.
#include <algorithm>

#include "cuda/xcorrvol.cuh"

namespace pcops::xcorr {
namespace {

constexpr int kFields = 2;  // more would not leave the registers for the sums

// The partial sums of one launch. A block leaves a line for each row of its tile and each side:
// entry t is the tile's last column minus t, less the block's first disparity on the right side.
struct Trails {
  Tiling tiling;
  int width, rows;  // of a tile, and of a plane
  bool wanted[2];

  __host__ __device__ int entries(int s) const { return width + s * tiling.chunk; }
  __host__ __device__ int64_t size(int s, int64_t planes) const {
    return wanted[s] ? planes * tiling.chunks * tiling.across * entries(s) * rows : 0;
  }
  __device__ int64_t at(int s, int64_t plane, int chunk, int tile, int y, int t) const {
    const int64_t block = (plane * tiling.chunks + chunk) * tiling.across + tile;
    return (block * entries(s) + t) * rows + y;
  }
  __device__ int64_t own(int s, int y, int t) const {
    return at(s, blockIdx.z, blockIdx.y, blockIdx.x % tiling.across, y, t);
  }

  // Calls visit(i, place) for each partial sum of (y, x + i), for i below kCount.
  template <int kCount, typename Visit>
  __device__ __forceinline__ void for_each(int s, int disps, int64_t plane, int y, int x,
                                           Visit visit) const {
    for (int chunk = 0; chunk < tiling.chunks; chunk++) {
      const int d = chunk * tiling.chunk, first = x + s * d;
      const unsigned filled = width + s * (min(tiling.chunk, disps - d) - 1);
      for (int tile = max(first, 0) / width; tile < tiling.across; tile++) {
        const int entry = tile * width + width - 1 - first;
        if (entry - kCount + 1 >= int(filled)) break;
        const int64_t place = at(s, plane, chunk, tile, y, entry);
#pragma unroll
        for (int i = 0; i < kCount; i++) {
          if (unsigned(entry - i) < filled) visit(i, place - i * rows);
        }
      }
    }
  }
};

// For each side, the sums over a window's pairs that give its offset and its slope.
template <typename R>
struct WindowSums {
  double* levels[2];
  R* scores[2];
};

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Moves a sum to the next lane, and from the last to the first.
template <typename Sum>
__device__ __forceinline__ Sum slide(Sum sum) {
  return __shfl_sync(kFullWarp, sum, lane() + 31);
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

  double levels[2][kRun] = {};
  R scores[2][kRun] = {};
  int64_t trail = trails.own(1, y, 31 - lane());
  const auto leave = [&](int s, int64_t at) {
    store_run(out.levels[s] + at, levels[s]);
    store_run(out.scores[s] + at, scores[s]);
  };
  for (int step = 0; step < count; step++, grads += area, trail += trails.rows) {
    const int f = step & (t.fields - 1), d = first + step;
    if (has_run && step + kFields < count)
      prefetch(grads + kFields * area + min(lane() % kRun, last_row) * p.width);
    if (f == 0) fill_products<kFields>(tile, t, p, plane, y0, x0, d);
    if (!has_run) continue;
    T grad[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i++) grad[i] = i <= last_row ? __ldcs(grads + i * p.width) : T{};
    const Windows<R> left(p, 0, plane, y, x), right(p, 1, plane, y, x - d);
    // The windows are used up before the tile is read, for there are no registers to hold both.
    double products[kRun];
    R shares[kRun], dots[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      const R norms = fabs(left.norm[i] * right.norm[i]);
      const R weight = over_norms(static_cast<R>(grad[i]), norms);
      shares[i] = weight * (norms * reciprocal(norms + R(XCORR_EPS)));
      products[i] = real_product(left.level[i], right.level[i]);
      levels[0][i] += weight * right.level[i];
      levels[1][i] = slide(levels[1][i]) + weight * left.level[i];
    }
    centre(dots, tile + f * t.field_size(), p, products, left.any_faint() | right.any_faint(),
           plane, y, x, d);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      scores[0][i] += shares[i] * dots[i];
      scores[1][i] = slide(scores[1][i]) + shares[i] * dots[i];
    }
    if (trails.wanted[1] && (lane() == 31 || step == count - 1)) {
      leave(1, trail);
#pragma unroll
      for (int i = 0; i < kRun; i++) levels[1][i] = 0, scores[1][i] = 0;
    }
  }
  if (has_run && trails.wanted[0]) leave(0, trails.own(0, y, 31 - lane()));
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
  // The trails run down the columns and the windows along the rows, so a warp takes some of each.
  const int64_t run = thread_index() / kRun;
  const int y = run / side.columns * kRun + threadIdx.x % kRun;
  const int x = run % side.columns - side.margin;
  if (!trails.wanted[s] || y >= p.height || x >= p.width) return;
  const int64_t at = p.window(s, blockIdx.z, y, x);
  const double level = side.level[at], norm = p.norms<R>(s)[at];
  double levels = 0, scores = 0;
  trails.for_each<1>(s, p.disps, blockIdx.z, y, x, [&](int, int64_t i) {
    levels += __ldg(sums.levels[s] + i);
    scores += __ldg(sums.scores[s] + i);
  });
  const double slope = xcorr_slope(scores, norm);
  terms.sides[s][at] = {(slope * level - levels) / p.block, slope};
}

// Keeps a choice between two floats from becoming one between two doubles, at twice the cost.
__device__ inline double widened(double x) { return x; }
__device__ inline double widened(float x) {
  asm("" : "+f"(x));
  return x;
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
    const int top = y0 + start - (p.block - 1), u = min(max(column, 0), p.width - 1);
    // Rows above the image read other prepared values, which go unused.
    const R* left = p.norms<R>(0) + p.window(0, plane, top, u);
    const R* right[kFields];
    const T* grads[kFields];
#pragma unroll
    for (int f = 0; f < kFields; f++) {
      right[f] = p.norms<R>(1) + p.window(1, plane, top, u - d - f);
      grads[f] = grad_volume + p.voxel(image, min(d + f, p.disps - 1), 0, u);
    }
    if (d + 2 * kFields <= first + count) {
      const int ahead = min(top + p.block - 1 + lane() % kRun, p.height - 1);
      prefetch(grads[0] + (kFields + lane() / kRun % kFields) * area + int64_t{ahead} * p.width);
    }
    const unsigned rows = u == column ? p.height : 0;
    return [=, width = p.width, last = p.height - 1U](Term j, double* sums) {
      const int v = min(unsigned(top + int(j)), last);
      const bool inside = unsigned(top + int(j)) < rows;
      const R own = __ldg(left + j * kStrip);
#pragma unroll
      for (int f = 0; f < kFields; f++) {
        const R grad = static_cast<R>(__ldg(strided(grads[f], v, width)));
        const R norms = fabs(own * __ldg(right[f] + j * kStrip));
        const R weight = grad * reciprocal(norms + R(XCORR_EPS));
        sums[f] += widened(inside && norms != 0 ? weight : 0);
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
      for (int i = 0; i < kRun; i++) sums[0][i] += weights[i] * __ldg(right + i * kStrip);
    }
    if (!trails.wanted[1]) continue;
    const double* left = p.pixel(0, plane, row, x);
#pragma unroll
    for (int i = kRun - 1; i >= 0; i--) {
      // Columns beyond the padding are copies too, and may be NaN, but no window holds them.
      const double pixel = x + i < p.width + p.block - 1 ? __ldg(left + i * kStrip) : 0;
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

// Writes each padded pixel's gradient over the side's levels, which have served their purpose.
__global__ void __launch_bounds__(kThreads, 3)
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
      const double* column =
          &terms.sides[s][p.window(s, plane, top, max(u, -side.margin))].x + part;
      return [=, &p, &side](Term j, double* sum) {
        const bool inside = u >= -side.margin && u < p.width && top + j >= 0 && top + j < p.height;
        *sum += inside ? __ldg(column + j * 2 * kStrip) : 0;
      };
    });
    if (!has_run) continue;
    double held[kRun];
    read_tile(held, tile, p.block);
#pragma unroll
    for (int i = 0; i < kRun; i++)
      grads[i] += part ? -held[i] * *p.pixel(s, plane, y, min(x + i, end)) : held[i];
  }
  if (!has_run || x >= end) return;
  trails.for_each<kRun>(s, p.disps, plane, y, x,
                        [&](int i, int64_t at) { grads[i] += __ldg(sums.sides[s] + at); });
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    if (x + i < end) side.level[p.window(s, plane, y, x + i)] = grads[i];
  }
}

// Gives each pixel the gradient of all its copies. Those at the ends of a row have many, so the
// warp adds them up together.
__global__ void __launch_bounds__(kThreads)
    fold_padding(const __grid_constant__ Planes p, const __grid_constant__ pcops_xcorrvol_args a) {
  const int s = blockIdx.y;
  if (!a.grads[s]) return;
  const Side& side = p.sides[s];
  const auto sum_copies = [&](int y, int x, int first, int stride) {
    const xcorr_copies down = copies_of(y, p.height, p.block, 0);
    const xcorr_copies along = copies_of(x, p.width, p.block, side.margin);
    double sum = 0;
    for (int64_t u = along.begin + first; u < along.end; u += stride) {
      const double* column = side.level + p.window(s, blockIdx.z, 0, u - side.margin);
#pragma unroll 4
      for (int v = down.begin; v < down.end; v++) sum += column[v * kStrip];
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
  split_disparities(ctx, t, a.disps, planes, 5);
  trails.rows = t.down * tile_rows;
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
      pixel_sums.sides[s] = window_sums.levels[s] =
          reinterpret_cast<double*>(terms.sides[s] + size);
      window_sums.scores[s] = reinterpret_cast<R*>(window_sums.levels[s] + count);
    }
    return PCOPS_OK;
  }

  pcops_status run(pcops_context* ctx, const pcops_xcorrvol_args& a, unsigned planes) const {
    const auto* grad_volume = static_cast<const T*>(a.volume);
    const auto tiles = [&](const Tiling& t, size_t more) {
      return Shape{dim3(t.across * t.down, t.chunks, planes), kThreads, t.shared_bytes() + more};
    };
    const auto rows_of = [&](int64_t columns) {
      return Shape{dim3(blocks_for(pcops_round_up(p.height, kRun) * columns, kThreads), 2, planes),
                   kThreads};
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
