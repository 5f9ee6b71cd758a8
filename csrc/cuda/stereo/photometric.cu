// The photometric losses over tiles in shared memory. Gradients are gathered, never scattered.
#include "common/stereo/photometric.h"

#include "common/stereo/kernels.h"
#include "cuda/base/warp.cuh"
#include "cuda/stereo/photometric_lines.cuh"
#include "cuda/stereo/window_sums.cuh"

namespace pcops {
namespace {

using Args = pcops_photometric_args;

constexpr int kTileRows = 32;
constexpr int kBoxColumns = 64, kBoxThreads = kTileRows * kBoxColumns / kRun;
constexpr int kCensusColumns = 32, kCensusThreads = kTileRows * kCensusColumns / kRun;

struct Tiles {
  int across, down;
  int64_t count;
  int rows, columns, pitch;  // of a tile with its halo; the pitch is odd
  unsigned per_column;       // 2^32 / columns, rounded up

  Tiles(const Args& a, int64_t planes, int width, int halo)
      : across(pcops_ceil_div(a.width, width)),
        down(pcops_ceil_div(a.height, kTileRows)),
        count(planes * across * down),
        rows(kTileRows + halo),
        columns(width + halo),
        pitch(columns | 1),
        per_column(0xffffffffU / columns + 1) {}

  __host__ __device__ int64_t size() const { return int64_t{rows} * pitch; }
};

struct Place {
  int64_t plane;
  int y, x;

  __device__ Place(const Tiles& t, int64_t tile, int width) {
    const int64_t row = tile / t.across;
    plane = row / t.down;
    y = static_cast<int>(row - plane * t.down) * kTileRows;
    x = static_cast<int>(tile - row * t.across) * width;
  }
};

template <typename T>
__device__ __forceinline__ const T* plane_of(const Args& a, const void* data, int64_t plane) {
  return static_cast<const T*>(data) + plane * a.height * a.width;
}

// Calls put(place in the tile, get(place in the plane), whether it lies in the image) for the tile
// whose halo starts at (y, x), with several loads in flight.
template <int kThreads, typename Get, typename Put>
__device__ __forceinline__ void load_tile(const Args& a, const Tiles& t, int y, int x, Get get,
                                          Put put) {
  constexpr int kBatch = 6;
  const int count = t.rows * t.columns, h = a.height, w = a.width;
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    decltype(get(0)) values[kBatch];
    int places[kBatch];
    bool inside[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      const int row = __umulhi(first + i * kThreads, t.per_column);
      const int column = first + i * kThreads - row * t.columns;
      const int v = min(max(y + row, 0), h - 1), u = min(max(x + column, 0), w - 1);
      values[i] = get(int64_t{v} * w + u);
      places[i] = row * t.pitch + column;
      inside[i] = v == y + row && u == x + column;
    }
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      if (first + i * kThreads < count) put(places[i], values[i], inside[i]);
    }
  }
}

template <int kThreads, typename T>
__device__ __forceinline__ void load_upstream(Real<T>* tile, const Args& a, const Tiles& t,
                                              int64_t image, int y, int x) {
  const T* upstream = plane_of<T>(a, a.loss, image);
  load_tile<kThreads>(
      a, t, y, x, [&](int64_t i) { return static_cast<Real<T>>(__ldg(upstream + i)); },
      [&](int at, Real<T> value, bool inside) { tile[at] = inside ? value : 0; });
}

// In the backward pass the first and last pixel of an axis take each window as often as it reads
// them. Term j of the run that starts at pixel `first` is the window at first + j - (block - 1)
// / 2.
template <typename R>
__device__ __forceinline__ void weigh_ends(R (&sums)[kRun], const R* terms, int stride, int first,
                                           int size, int block) {
  if (first > 0 && first + kRun < size) return;
#pragma unroll 1
  for (int end = 0; end < 2; end++) {
    const int pixel = end * (size - 1), at = pixel - first;
    if (at < 0 || at >= kRun) continue;
    R sum = 0;
    for (int j = 0; j < block; j++) {
      sum += terms[(at + j) * stride] * times_read(pixel + j - (block - 1) / 2, pixel, size, block);
    }
#pragma unroll
    for (int i = 0; i < kRun; i++) sums[i] = i == at ? sum : sums[i];
  }
}

// Window sums of a loaded tile. A thread gets a run down column threadIdx.x % kBoxColumns.
template <bool kBackward, typename R>
__device__ __forceinline__ void sum_windows(R (&sums)[kRun], R* tile, const Args& a, const Tiles& t,
                                            Place at) {
  constexpr int kPitch = kBoxColumns + 1;
  R* along = tile + t.size();
  __syncthreads();
  for (int item = threadIdx.x; item < t.rows * (kBoxColumns / kRun); item += kBoxThreads) {
    const int row = item % t.rows, first = item / t.rows * kRun;
    const R* terms = tile + row * t.pitch + first;
    sum_run(sums, a.block, terms, 1);
    if (kBackward) weigh_ends(sums, terms, 1, at.x + first, a.width, a.block);
#pragma unroll
    for (int i = 0; i < kRun; i++) along[row * kPitch + first + i] = sums[i];
  }
  __syncthreads();
  const int first = threadIdx.x / kBoxColumns * kRun;
  const R* terms = along + first * kPitch + threadIdx.x % kBoxColumns;
  sum_run(sums, a.block, terms, kPitch);
  if (kBackward) weigh_ends(sums, terms, kPitch, at.y + first, a.height, a.block);
}

template <typename T>
__global__ void __launch_bounds__(kBoxThreads)
    box_loss(const Args a, const Tiles t, Real<T> scale) {
  using R = Real<T>;
  R* tile = shared_memory<R>();
  const int halo = a.block / 2;
  for (int64_t index = blockIdx.x; index < t.count; index += gridDim.x) {
    const Place at(t, index, kBoxColumns);
    for (int64_t c = 0; c < a.channels; c++) {
      const T* estimate = plane_of<T>(a, a.images[0], at.plane * a.channels + c);
      const T* target = plane_of<T>(a, a.images[1], at.plane * a.channels + c);
      load_tile<kBoxThreads>(
          a, t, at.y - halo, at.x - halo,
          [&](int64_t i) {
            return static_cast<R>(__ldg(estimate + i)) - static_cast<R>(__ldg(target + i));
          },
          [&](int i, R gap, bool) {
            tile[i] = (c > 0 ? tile[i] : 0) + penalty(is_squared(a.kind), gap);
          });
    }
    R sums[kRun];
    sum_windows<false>(sums, tile, a, t, at);
    const int y = at.y + threadIdx.x / kBoxColumns * kRun, x = at.x + threadIdx.x % kBoxColumns;
    T* loss = static_cast<T*>(a.loss) + (at.plane * a.height + y) * a.width + x;
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      if (x < a.width && y + i < a.height) loss[i * a.width] = static_cast<T>(sums[i] * scale);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kBoxThreads, 3)
    box_gradient(const Args a, const Tiles t, Real<T> scale) {
  using R = Real<T>;
  R* tile = shared_memory<R>();
  const int halo = (a.block - 1) / 2;
  for (int64_t index = blockIdx.x; index < t.count; index += gridDim.x) {
    const Place at(t, index, kBoxColumns);
    load_upstream<kBoxThreads, T>(tile, a, t, at.plane, at.y - halo, at.x - halo);
    R sums[kRun];
    sum_windows<true>(sums, tile, a, t, at);
    const int y = at.y + threadIdx.x / kBoxColumns * kRun, x = at.x + threadIdx.x % kBoxColumns;
    const int rows = x < a.width ? a.height - y : 0;
    for (int64_t c = 0; c < a.channels && rows > 0; c++) {
      const int64_t first = ((at.plane * a.channels + c) * a.height + y) * a.width + x;
      R gaps[kRun];
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        const int64_t pixel = first + min(i, rows - 1) * a.width;
        gaps[i] = static_cast<R>(__ldg(static_cast<const T*>(a.images[0]) + pixel)) -
                  static_cast<R>(__ldg(static_cast<const T*>(a.images[1]) + pixel));
      }
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        const R grad = penalty_slope(is_squared(a.kind), gaps[i]) * sums[i] * scale;
        if (i < rows && a.grads[0])
          static_cast<T*>(a.grads[0])[first + i * a.width] = static_cast<T>(grad);
        if (i < rows && a.grads[1])
          static_cast<T*>(a.grads[1])[first + i * a.width] = static_cast<T>(-grad);
      }
    }
  }
}

// In the census kernels a lane has a row, and a thread a run along it: the innermost loop then
// reads neighbouring addresses, most of which the previous step has loaded.
template <typename R>
struct CensusRun {
  const R* centre;  // of the first pixel, in the first of the tile's planes
  int plane;
  R own[kRun], other[kRun];

  __device__ __forceinline__ CensusRun(const R* tile, const Tiles& t, int halo)
      : centre(tile + (halo + lane_index()) * t.pitch + halo + warp_index() * kRun),
        plane(t.size()) {
#pragma unroll
    for (int i = 0; i < kRun; i++) own[i] = centre[i], other[i] = centre[plane + i];
  }

  // Adds term(i, own difference, other difference, the neighbour's address) over a window. Each
  // row is summed by itself, so that rounding errors grow with the block and not with its square.
  template <typename TermOf>
  __device__ __forceinline__ void sweep(R (&sums)[kRun], const Tiles& t, int first, int block,
                                        TermOf term) const {
#pragma unroll 1
    for (int dy = first; dy < first + block; dy++) {
      const R* row = centre + dy * t.pitch + first;
      R along[kRun] = {};
#pragma unroll 3
      for (int dx = 0; dx < block; dx++) {
#pragma unroll
        for (int i = 0; i < kRun; i++)
          along[i] += term(i, own[i] - row[dx + i], other[i] - row[plane + dx + i], row + dx + i);
      }
#pragma unroll
      for (int i = 0; i < kRun; i++) sums[i] += along[i];
    }
  }
};

template <typename T>
__device__ __forceinline__ void load_pair(Real<T>* tile, const Args& a, const Tiles& t, int side,
                                          int64_t plane, Place at) {
  using Pair = Pack<Real<T>, 2>;
  const T* own = plane_of<T>(a, a.images[side], plane);
  const T* other = plane_of<T>(a, a.images[1 - side], plane);
  const int halo = a.block / 2, size = t.size();
  __syncthreads();
  load_tile<kCensusThreads>(
      a, t, at.y - halo, at.x - halo,
      [&](int64_t i) {
        return Pair{{static_cast<Real<T>>(__ldg(own + i)), static_cast<Real<T>>(__ldg(other + i))}};
      },
      [&](int i, Pair pair, bool) { tile[i] = pair.at[0], tile[size + i] = pair.at[1]; });
}

// Turns the runs into rows, and stores the pixels that lie `border` or more inside the image.
template <typename T>
__device__ __forceinline__ void store_runs(const Real<T> (&sums)[kRun], Real<T>* tile,
                                           const Args& a, void* out, Place at, int border,
                                           Real<T> scale) {
  constexpr int kPitch = kCensusColumns + 1;
  const int lane = lane_index(), first = warp_index() * kRun;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRun; i++) tile[lane * kPitch + first + i] = sums[i] * scale;
  __syncthreads();
  for (int i = first; i < first + kRun; i++) {
    const int y = at.y + i, x = at.x + lane;
    if (min(y, x) < border || y >= a.height - border || x >= a.width - border) continue;
    static_cast<T*>(out)[(at.plane * a.height + y) * a.width + x] =
        static_cast<T>(tile[i * kPitch + lane]);
  }
}

template <typename T, bool kSquared>
__global__ void __launch_bounds__(kCensusThreads)
    census_loss(const Args a, const Tiles t, Real<T> scale) {
  using R = Real<T>;
  R* tile = shared_memory<R>();
  const R eps = a.eps;
  const int block = a.block;
  for (int64_t index = blockIdx.x; index < t.count; index += gridDim.x) {
    const Place at(t, index, kCensusColumns);
    R sums[kRun] = {};
    for (int64_t c = 0; c < a.channels; c++) {
      load_pair<T>(tile, a, t, 0, at.plane * a.channels + c, at);
      __syncthreads();
      CensusRun<R>(tile, t, block / 2)
          .sweep(sums, t, -(block / 2), block, [&](int, R own, R other, const R*) {
            return penalty(kSquared, census_gap(own, other, eps));
          });
    }
    store_runs<T>(sums, tile, a, a.loss, at, 0, scale);
  }
}

// The pixels on a plane's border, which also stand for their copies in the padding.
__host__ __device__ inline int64_t border_pixels(const Args& a) {
  return a.height * a.width - pcops_max(a.height - 2, 0) * pcops_max(a.width - 2, 0);
}

// Their place in the plane: the first row, the last, then the ends of the others.
__device__ inline int64_t border_pixel(const Args& a, int64_t i) {
  if (i < a.width || a.width < 3) return i;
  if (i < 2 * a.width) return (a.height - 2) * a.width + i;
  i -= 2 * a.width;
  return (i / 2 + 1) * a.width + i % 2 * (a.width - 1);
}

// The first `border_blocks` blocks take the borders, the rest the tiles.
template <typename T, bool kSquared>
__global__ void __launch_bounds__(kCensusThreads, 4)
    census_gradient(const __grid_constant__ Args a, const Tiles t, Real<T> scale,
                    int border_blocks) {
  using R = Real<T>;
  if (blockIdx.x < border_blocks) {
    const int64_t each = border_pixels(a), count = a.batch * a.channels * each;
    for (int64_t i = thread_index(); i < count; i += int64_t{border_blocks} * kCensusThreads) {
      store_pixel_gradients(&a, i / each * a.height * a.width + border_pixel(a, i % each), scale);
    }
    return;
  }
  R* tile = shared_memory<R>();
  const R eps = a.eps;
  const int block = a.block, halo = block / 2;
  for (int64_t index = blockIdx.x - border_blocks; index < t.count;
       index += gridDim.x - border_blocks) {
    const Place at(t, index, kCensusColumns);
    load_upstream<kCensusThreads, T>(tile + 2 * t.size(), a, t, at.plane / a.channels, at.y - halo,
                                     at.x - halo);
#pragma unroll 1
    for (int side = 0; side < 2; side++) {
      if (!a.grads[side]) continue;
      load_pair<T>(tile, a, t, side, at.plane, at);
      __syncthreads();
      const CensusRun<R> run(tile, t, halo);
      R sums[kRun] = {}, here[kRun];
      // An odd block's window is also the set of those that hold the pixel. An even block's is not,
      // and takes a pass for each.
#pragma unroll 1
      for (int pass = 0; pass < 2 - block % 2; pass++) {
        const R there = pass == 1 || block % 2 == 1;
#pragma unroll
        for (int i = 0; i < kRun; i++) here[i] = pass == 0 ? run.centre[2 * run.plane + i] : 0;
        run.sweep(sums, t, pass - halo, block, [&](int i, R own, R other, const R* neighbour) {
          return census_slope(kSquared, own, other, eps) *
                 fma(there, neighbour[2 * run.plane], here[i]);
        });
      }
      store_runs<T>(sums, tile, a, a.grads[side], at, 1, scale);
    }
  }
}

// For blocks whose halo does not fit in shared memory.
template <typename R>
__global__ void pixel_by_pixel(const __grid_constant__ Args a, int64_t count, bool backward,
                               R scale) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    backward ? store_pixel_gradients(&a, i, scale) : store_pixel_loss(&a, i, scale);
  }
}

bool can_run(pcops_kernel kernel, bool census, bool tiles_fit) {
  return kernel == CUDA_PHOTOMETRIC_TILES ? tiles_fit
                                          : kernel == CUDA_PHOTOMETRIC_PIXELS || !census;
}

// Tiles win where they fit in shared memory. Only the census loss is not separable.
pcops_kernel fastest(bool census, bool tiles_fit) {
  return tiles_fit ? CUDA_PHOTOMETRIC_TILES
         : census  ? CUDA_PHOTOMETRIC_PIXELS
                   : CUDA_PHOTOMETRIC_LINES;
}

template <typename T>
pcops_status run(pcops_context* ctx, const Args& a, bool backward) {
  using R = Real<T>;
  const bool census = is_census(a.kind), squared = is_squared(a.kind);
  const R scale = backward ? gradient_scale(&a) : loss_scale(&a);
  const int64_t planes = a.batch * (backward ? a.channels : 1);
  const Tiles t = census ? Tiles(a, planes, kCensusColumns, a.block / 2 * 2)
                         : Tiles(a, a.batch, kBoxColumns, a.block - 1);
  const int64_t elements =
      census ? (2 + backward) * t.size() : t.size() + t.rows * int64_t{kBoxColumns + 1};
  const bool fit = elements <= device_info(ctx).shared_bytes / int64_t{sizeof(R)} && a.channels > 0;
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, census, fit);
  pcops_note_kernel(kernel);
  if (kernel == CUDA_PHOTOMETRIC_LINES) return box_loss_by_lines(ctx, a, backward);
  if (kernel == CUDA_PHOTOMETRIC_PIXELS) {
    const int64_t count = planes * a.height * a.width;
    return launch(ctx, pixel_by_pixel<R>, {blocks_for(count, 128), 128}, a, count, backward, scale);
  }
  Shape shape = {blocks_for(t.count, 1), unsigned(census ? kCensusThreads : kBoxThreads),
                 elements * sizeof(R)};
  if (!census) return launch(ctx, backward ? box_gradient<T> : box_loss<T>, shape, a, t, scale);
  if (!backward)
    return launch(ctx, squared ? census_loss<T, true> : census_loss<T, false>, shape, a, t, scale);
  const int border_blocks =
      pcops_min(blocks_for(planes * border_pixels(a), kCensusThreads), 1 << 20);
  shape.grid.x += border_blocks;
  return launch(ctx, squared ? census_gradient<T, true> : census_gradient<T, false>, shape, a, t,
                scale, border_blocks);
}

}  // namespace

extern "C" pcops_status pcops_photometric_cuda(pcops_context* ctx, const Args* a) {
  return with_floating(ctx, a->dtype,
                       [&](auto element) { return run<decltype(element)>(ctx, *a, false); });
}

extern "C" pcops_status pcops_photometric_backward_cuda(pcops_context* ctx, const Args* a) {
  return with_floating(ctx, a->dtype,
                       [&](auto element) { return run<decltype(element)>(ctx, *a, true); });
}

}  // namespace pcops
