// The correlation volume: prepares the images, and sums windows tile by tile.
#include "cuda/stereo/xcorrvol.cuh"

#include <algorithm>

#include "common/stereo/kernels.h"

namespace pcops::xcorr {
namespace {

constexpr int kMaxFields = 4;
constexpr int kMeasured = 128;  // columns of a tile of prepare_tile, which has kRun rows

// The sum and the sum of squares of some pixels' differences from `origin`, which is one of them.
// A flat window's norm is therefore exactly 0.
struct Moments {
  double origin, first, second;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_tile(const __grid_constant__ Planes p, const T* left, const T* right) {
  const int s = blockIdx.y, k = p.block, span = kMeasured + k - 1;
  const Side& side = p.sides[s];
  const int down = p.rows / kRun, across = pcops_ceil_div(p.sides[1].columns, kMeasured);
  const int64_t plane = blockIdx.x / down / across;
  const int y0 = blockIdx.x % down * kRun, u0 = blockIdx.x / down % across * kMeasured;
  if (u0 >= side.columns) return;
  const T* image = (s ? right : left) + (p.first + plane) * p.height * p.width;
  Moments* columns = shared_memory<Moments>();

  const int row = warp_index(), y = y0 + row;
  for (int u = lane_index(); u < span; u += 32) {
    const T* column = image + min(max(u0 + u - side.margin - k / 2, 0), p.width - 1);
    const auto pixel = [&](int j) -> double {
      return static_cast<Real<T>>(
          column[int64_t{min(max(y + j - k / 2, 0), p.height - 1)} * p.width]);
    };
    Moments m = {pixel(0), 0, 0};
#pragma unroll 4
    for (int j = 1; j < k; j++) {
      const double step = pixel(j) - m.origin;
      m.first += step;
      m.second += step * step;
    }
    columns[row * span + u] = m;
  }
  __syncthreads();

  for (int i = threadIdx.x; i < kMeasured * kRun && u0 + i / kRun < side.columns; i += kThreads) {
    *p.pixel(s, plane, y0 + i % kRun, u0 + i / kRun - side.margin) =
        p.stored(columns[i % kRun * span + i / kRun].origin);
  }
  const double per_side = 1.0 / k, per_pixel = per_side * per_side;
  for (int u = lane_index(); u < kMeasured && u0 + u < side.columns; u += 32) {
    const Moments* own = columns + row * span + u;
    Moments m = {own->origin, 0, 0};
#pragma unroll 4
    for (int j = 0; j < k; j++) {
      const double step = own[j].origin - m.origin, moved = own[j].first + k * step;
      m.first += moved;
      m.second += own[j].second + step * (own[j].first + moved);
    }
    const double energy = m.second - m.first * m.first * per_pixel;
    const double level = m.origin * k + m.first * per_side;
    const int x = u0 + u - side.margin;
    const bool none = y >= p.height || x >= p.width || energy <= 0;
    const bool faint = energy < level * level * p.trusted_fraction(sizeof(T) == 8);
    const Real<T> norm = sqrt(energy);
    side.level[p.window(s, plane, y, x)] = p.stored(level);
    p.norms<Real<T>>(s)[p.window(s, plane, y, x)] = none ? 0 : faint ? -norm : norm;
  }
}

template <typename T, typename W>
__global__ void __launch_bounds__(kThreads, 2)
    fill_volume(const __grid_constant__ Planes p, const Tiling t, T* volume) {
  using R = Real<T>;
  W* tile = shared_memory<W>();
  // With several channels, each thread's running totals follow the tile.
  R* totals = reinterpret_cast<R*>(tile + t.fields * t.field_size()) + threadIdx.x;
  const int x0 = blockIdx.x % t.across * kBreadth, y0 = blockIdx.x / t.across * t.length;
  const int x = x0 + lane_index(), y = y0 + run_start();
  const bool has_run = run_start() < t.length && y < p.height;
  const int stored = x < p.width ? p.height - y : 0;
  const int first = blockIdx.y * t.chunk, end = min(first + t.chunk, p.disps);
  for (int d0 = first; d0 < end; d0 += t.fields) {
    for (int64_t c = 0; c < p.channels; c++) {
      const int64_t plane = blockIdx.z * p.channels + c;
      fill_products<kMaxFields>(tile, t, p, plane, y0, x0, d0);
      if (!has_run) continue;
      const Windows<R, W> left(p, 0, plane, y, x);
      T* out = volume + p.voxel(blockIdx.z, d0, y, x);
#pragma unroll 1
      for (int f = 0; f < t.fields && d0 + f < end; f++, out += int64_t{p.height} * p.width) {
        R scores[kRun];
        const Windows<R, W> right(p, 1, plane, y, x - d0 - f);
        W levels[kRun];
#pragma unroll
        for (int i = 0; i < kRun; i++) levels[i] = wide_product(left.level[i], right.level[i]);
        centre(scores, tile + f * t.field_size(), p, levels, left.any_faint() | right.any_faint(),
               plane, y, x, d0 + f);
#pragma unroll
        for (int i = 0; i < kRun; i++)
          scores[i] = over_norms(scores[i], fabs(left.norm[i] * right.norm[i]));
        if (p.channels > 1) {
#pragma unroll
          for (int i = 0; i < kRun; i++) {
            R& total = totals[(f * kRun + i) * kThreads];
            total = scores[i] += c > 0 ? total : 0;
          }
          if (c < p.channels - 1) continue;
        }
#pragma unroll
        for (int i = 0; i < kRun; i++) {
          if (i < stored) __stcs(out + i * p.width, static_cast<T>(scores[i]));
        }
      }
    }
  }
}

template <typename T, typename W>
pcops_status launch_volume(pcops_context* ctx, const Planes& p, int64_t images, T* volume) {
  const size_t totals = p.channels > 1 ? sizeof(Real<T>) * kRun * kThreads : 0;
  Tiling t = plan_tiles(ctx, p.block, kMaxFields, 0, totals);
  t.across = pcops_ceil_div(p.width, kBreadth);
  t.down = pcops_ceil_div(p.height, t.length);
  split_disparities(ctx, t, p.disps, images, 16);
  const dim3 grid(t.across * t.down, t.chunks, images);
  return launch(ctx, fill_volume<T, W>, {grid, kThreads, t.shared_bytes() + totals * t.fields}, p,
                t, volume);
}

bool can_run(pcops_kernel kernel, pcops_dtype dtype, const DeviceInfo&) {
  return kernel == CUDA_XCORRVOL_DOUBLES || dtype != PCOPS_F64;
}

pcops_kernel fastest(pcops_dtype dtype, const DeviceInfo& device) {
  return device.quick_doubles || dtype == PCOPS_F64 ? CUDA_XCORRVOL_DOUBLES
                                                    : CUDA_XCORRVOL_FLOAT_PAIRS;
}

}  // namespace

pcops_status plan_planes(pcops_context* ctx, const pcops_xcorrvol_args& a, Planes& p) {
  const DeviceInfo device = device_info(ctx);
  // The shortest tile has to fit into shared memory, beside the 16 KiB of either pass's own sums.
  if (!device.ampere && a.block > 175) {
    return pcops_fail(ctx, PCOPS_INVALID_ARGUMENT,
                      "block_size must be at most 175 on a Turing GPU");
  }
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, a.dtype, device);
  pcops_note_kernel(kernel);
  p = {{}, int(a.height), int(a.width), int(a.disps), int(a.block)};
  p.in_pairs = kernel == CUDA_XCORRVOL_FLOAT_PAIRS;
  p.rows = pcops_round_up(a.height + a.block - 1, kStrip);
  p.channels = a.channels;
  // Tiles and fields are always whole, so they read a little beyond the padding.
  p.sides[1].margin = p.disps + kMaxFields;
  for (Side& side : p.sides)
    side.columns = pcops_round_up(side.margin + a.width + a.block + kBreadth, kStrip);
  return PCOPS_OK;
}

pcops_status allocate_planes(pcops_context* ctx, Planes& p, int64_t count, pcops_dtype dtype) {
  const int64_t norm_bytes = dtype == PCOPS_F64 ? 8 : 4;
  char* memory = nullptr;
  PCOPS_TRY_ALLOCATE(
      ctx, memory, count * p.rows * (p.sides[0].columns + p.sides[1].columns) * (16 + norm_bytes));
  for (Side& side : p.sides) {
    const int64_t size = count * p.rows * side.columns;
    side.pixels = reinterpret_cast<double*>(memory);
    side.level = side.pixels + size;
    side.norm = side.level + size;
    memory += size * (16 + norm_bytes);
  }
  return PCOPS_OK;
}

pcops_status prepare_planes(pcops_context* ctx, const pcops_xcorrvol_args& a, const Planes& p,
                            int64_t count) {
  const dim3 grid(count * (p.rows / kRun) * pcops_ceil_div(p.sides[1].columns, kMeasured), 2);
  const size_t bytes = sizeof(Moments) * kRun * (kMeasured + p.block - 1);
  return with_floating(ctx, a.dtype, [&](auto element) {
    using T = decltype(element);
    return launch(ctx, prepare_tile<T>, {grid, kThreads, bytes}, p,
                  static_cast<const T*>(a.images[0]), static_cast<const T*>(a.images[1]));
  });
}

Tiling plan_tiles(const pcops_context* ctx, int block, int max_fields, size_t reserved,
                  size_t per_field) {
  const size_t room = device_info(ctx).shared_bytes;
  Tiling t = {};
  const auto fits = [&] { return t.shared_bytes() + reserved + t.fields * per_field <= room; };
  t.length = block <= kMaxLength / 2 + 1 ? (kMaxLength + 1 - block) / kRun * kRun : kMaxLength;
  t.span = t.length + block - 1;
  t.fields = max_fields;
  while (t.fields > 1 && !fits()) t.fields /= 2;
  for (; t.length > kRun && !fits(); t.length -= kRun) t.span -= kRun;
  return t;
}

void split_disparities(const pcops_context* ctx, Tiling& t, int disps, int64_t count, int blocks) {
  const int64_t wanted = int64_t{device_info(ctx).multiprocessors} * blocks;
  const int64_t chunks = pcops_ceil_div(wanted, count * t.across * t.down);
  t.chunk = pcops_round_up(pcops_max(pcops_ceil_div(disps, chunks), 8), kMaxFields);
  t.chunks = pcops_ceil_div(disps, t.chunk);
}

extern "C" pcops_status pcops_xcorrvol_cuda(pcops_context* ctx, const pcops_xcorrvol_args* a) {
  const int64_t voxels = a->disps * a->height * a->width;
  if (a->channels == 0)
    return fill_bytes(ctx, a->volume, 0, a->batch * voxels * pcops_dtype_size(a->dtype));
  Planes p;
  PCOPS_TRY(plan_planes(ctx, *a, p));
  const int64_t group = xcorr_group(a->batch, a->channels * p.rows * p.sides[1].columns);
  PCOPS_TRY(allocate_planes(ctx, p, group * a->channels, a->dtype));
  for (int64_t first = 0; first < a->batch; first += group) {
    const int64_t images = std::min(group, a->batch - first);
    p.first = first * a->channels;
    PCOPS_TRY(prepare_planes(ctx, *a, p, images * a->channels));
    PCOPS_TRY(with_types(ctx, a->dtype, p, [&](auto element, auto wide) {
      using T = decltype(element);
      return launch_volume<T, decltype(wide)>(ctx, p, images,
                                              static_cast<T*>(a->volume) + first * voxels);
    }));
  }
  return PCOPS_OK;
}

}  // namespace pcops::xcorr
