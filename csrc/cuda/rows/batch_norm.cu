// Batch normalisation of rows.
//
// A thread keeps one pack of channels, and their coefficients, while it strides down the rows.
// Each block leaves partial sums, which a small kernel adds in a fixed order. A second pass walks
// the rows upwards, to start with those that the first has left in the L2 cache.
#include "common/rows/batch_norm.h"
#include "cuda/base/runtime.cuh"

namespace pcops {
namespace {

using Statistics = pcops_batch_statistics_args;
using Forward = pcops_batch_norm_args;
using Backward = pcops_batch_norm_backward_args;

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMaxPacks = 32;  // across a block
constexpr int kRowsInFlight = 4;
constexpr int kFinishChannels = 4;
constexpr int kFinishLanes = 64;

// A block is (packs, rows); the grid is (row slices, channel tiles).
template <typename T, int N>
struct Walker {
  using R = Real<T>;
  using Values = Pack<R, N>;
  // Plain words. Given narrow elements, the compiler would unpack each load before the next.
  using Stored = std::conditional_t<N == 1, T, uint4>;

  int64_t rows;
  int channels;
  pcops_row_mask mask;

  __device__ int rank() const { return threadIdx.y * blockDim.x + threadIdx.x; }
  __device__ int size() const { return blockDim.x * blockDim.y; }
  __device__ int tile_start() const { return blockIdx.y * blockDim.x * N; }
  __device__ int tile_width() const { return min(blockDim.x * N, channels - tile_start()); }
  __device__ int channel() const { return tile_start() + threadIdx.x * N; }

  static __device__ Stored load(const void* feats, int64_t at) {
    return *reinterpret_cast<const Stored*>(static_cast<const T*>(feats) + at);
  }
  static __device__ Values widened(Stored stored) {
    Pack<T, N> pack;
    memcpy(&pack, &stored, sizeof pack);
    Values values;
#pragma unroll
    for (int j = 0; j < N; j++) values.at[j] = static_cast<R>(pack.at[j]);
    return values;
  }
  static __device__ void store(void* feats, int64_t at, const Values& values) {
    Pack<T, N> pack;
#pragma unroll
    for (int j = 0; j < N; j++) pack.at[j] = static_cast<T>(values.at[j]);
    Stored stored;
    memcpy(&stored, &pack, sizeof pack);
    // An assignment would be compiled to a store for each word.
    __stwb(reinterpret_cast<Stored*>(static_cast<T*>(feats) + at), stored);
  }

  // Calls `use(at, values)` on this thread's packs of up to three arrays; the last two may be null.
  // For padding it stores zeros in `out` instead, if that is given.
  template <typename Use>
  __device__ void each_row(bool upwards, const void* first, const void* second, const void* third,
                           void* out, Use use) const {
    if (channel() >= channels) return;
    const int64_t step = int64_t{gridDim.x} * blockDim.y;
    const int64_t rows = mask.valid ? this->rows : valid_rows(mask, this->rows);
    const int64_t first_row = blockIdx.x * blockDim.y + threadIdx.y;
    for (int64_t row = rows + first_row; out && row < this->rows; row += step)
      store(out, row * channels + channel(), {});
    const int64_t stride = (upwards ? -step : step) * channels;
    for (int64_t row = first_row; row < rows; row += kRowsInFlight * step) {
      const int64_t start = upwards ? rows - 1 - row : row, at = start * channels + channel();
      uint8_t valid[kRowsInFlight] = {};
      Stored loaded[kRowsInFlight][3] = {};
#pragma unroll
      for (int u = 0; u < kRowsInFlight; u++) {
        if (row + u * step >= rows) continue;
        valid[u] = mask.valid ? mask.valid[start + u * (upwards ? -step : step)] : 1;
        loaded[u][0] = load(first, at + u * stride);
        if (second) loaded[u][1] = load(second, at + u * stride);
        if (third) loaded[u][2] = load(third, at + u * stride);
      }
#pragma unroll
      for (int u = 0; u < kRowsInFlight; u++) {
        if (row + u * step >= rows) continue;
        if (valid[u]) {
          const Values in[] = {widened(loaded[u][0]), widened(loaded[u][1]), widened(loaded[u][2])};
          use(at + u * stride, in);
        } else if (out) {
          store(out, at + u * stride, {});
        }
      }
    }
  }

  // Merges the threads' counts, means and squared distances from those means, into `partial`
  // (row slices, channels). The means are of distances from `origin`, which a block shares.
  __device__ void leave_moments(int count, const R (&means)[N], const R (&squares)[N],
                                const Values& origin, moments* partial) const {
    __shared__ int counts[kThreads];
    __shared__ R staged[2][kThreads * N];
    __shared__ R origins[kMaxPacks * N];
    if (threadIdx.x == 0) counts[threadIdx.y] = count;
#pragma unroll
    for (int j = 0; j < N; j++)
      staged[0][rank() * N + j] = means[j], staged[1][rank() * N + j] = squares[j];
#pragma unroll
    for (int j = 0; j < N && threadIdx.y == 0; j++) origins[threadIdx.x * N + j] = origin.at[j];
    __syncthreads();
    for (int c = rank(); c < tile_width(); c += size()) {
      const R *mean = staged[0] + c, *square = staged[1] + c;
      const int stride = blockDim.x * N;
      int rows_seen = 0;
      R centre = 0, sum = 0, spread = 0;
#pragma unroll 8
      for (int y = 0; y < blockDim.y; y++) {
        rows_seen += counts[y];
        centre = fma(static_cast<R>(counts[y]), mean[y * stride], centre);
      }
      centre /= max(rows_seen, 1);
#pragma unroll 8
      for (int y = 0; y < blockDim.y; y++) {
        const R distance = mean[y * stride] - centre, weighted = counts[y] * distance;
        sum += weighted;
        spread += fma(weighted, distance, square[y * stride]);
      }
      const double start = origins[c];
      partial[int64_t{blockIdx.x} * channels + tile_start() + c] = {static_cast<double>(rows_seen),
                                                                    start + centre, sum, spread};
    }
  }

  // Adds up the block's two sums for each channel, into `partial` (row slices, 2, channels).
  __device__ void leave_sums(const R (&sums)[2][N], R* partial) const {
    __shared__ R staged[2][kThreads * N];
#pragma unroll
    for (int j = 0; j < 2 * N; j++) staged[j / N][rank() * N + j % N] = sums[j / N][j % N];
    __syncthreads();
    for (int i = rank(); i < 2 * tile_width(); i += size()) {
      const int which = i >= tile_width(), c = i - which * tile_width();
      R sum = 0;
#pragma unroll 8
      for (int y = 0; y < blockDim.y; y++) sum += staged[which][y * blockDim.x * N + c];
      partial[(int64_t{blockIdx.x} * 2 + which) * channels + tile_start() + c] = sum;
    }
  }
};

// This thread's share of the coefficients, which the block computes once.
template <typename T, int N>
struct Affine {
  using R = Real<T>;
  R mean[N], scale[N], bias[N];

  __device__ Affine(const Forward& a, const Walker<T, N>& walker) {
    __shared__ R staged[3][kMaxPacks * N];
    for (int i = walker.rank(); i < walker.tile_width(); i += walker.size()) {
      const int c = walker.tile_start() + i;
      const R spread = channel_value(a.variance, c, 1) + a.eps;
      staged[0][i] = channel_value(a.mean, c, 0);
      staged[1][i] = static_cast<R>(channel_value(a.weight, c, 1)) / sqrt(spread);
      staged[2][i] = channel_value(a.bias, c, 0);
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < N; j++) {
      const int i = min(static_cast<int>(threadIdx.x) * N + j, walker.tile_width() - 1);
      mean[j] = staged[0][i], scale[j] = staged[1][i], bias[j] = staged[2][i];
    }
  }

  __device__ R centred(const Pack<R, N>& in, int j) const { return in.at[j] - mean[j]; }
  __device__ R operator()(R x, int j) const { return fma(x, scale[j], bias[j]); }
};

// Within an ulp, and exact for 1.
__device__ float reciprocal(float x) { return __fdividef(1, x); }
__device__ double reciprocal(double x) { return 1 / x; }

#define ROW_KERNEL __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)

// Welford's update, so that no sum cancels wherever an outlier stands. It runs on distances from
// the block's first row, so that a large mean costs no precision either.
template <typename T, int N>
ROW_KERNEL sum_moments(const Statistics a, const Walker<T, N> walker, moments* partial) {
  using R = Real<T>;
  if (blockIdx.x + blockIdx.y + walker.rank() == 0 && tracks_batch(&a)) ++*a.batches;
  const int64_t first = blockIdx.x * blockDim.y;
  Pack<R, N> origin = {};
  if (first < a.rows && !is_padding(a.mask, first) && walker.channel() < a.channels)
    origin = walker.widened(walker.load(a.in, first * a.channels + walker.channel()));
  int count = 0;
  R means[N] = {}, squares[N] = {};
  walker.each_row(false, a.in, nullptr, nullptr, nullptr, [&](int64_t, const auto* in) {
    const R share = reciprocal(static_cast<R>(++count));
#pragma unroll
    for (int j = 0; j < N; j++) {
      const R x = in[0].at[j] - origin.at[j], step = x - means[j];
      means[j] = fma(step, share, means[j]);
      squares[j] = fma(step, x - means[j], squares[j]);
    }
  });
  walker.leave_moments(count, means, squares, origin, partial);
}

template <typename T, int N>
ROW_KERNEL normalize(const Forward a, const Walker<T, N> walker) {
  const Affine<T, N> affine(a, walker);
  walker.each_row(true, a.in, a.residual, nullptr, a.out, [&](int64_t at, const auto* in) {
    Pack<Real<T>, N> out;
#pragma unroll
    for (int j = 0; j < N; j++) {
      Real<T> y = affine(affine.centred(in[0], j), j);
      if (a.residual) y += in[1].at[j];
      out.at[j] = a.relu && y <= 0 ? 0 : y;
    }
    walker.store(a.out, at, out);
  });
}

template <typename T, int N, bool kResidual>
ROW_KERNEL sum_gradients(const Backward a, const Walker<T, N> walker, Real<T>* partial) {
  using R = Real<T>;
  const Affine<T, N> affine(a.forward, walker);
  R sums[2][N] = {};
  const auto add = [&](int64_t at, const auto* in) {
    Pack<R, N> passed;
#pragma unroll
    for (int j = 0; j < N; j++) {
      const R x = affine.centred(in[0], j);
      const bool shut = kResidual ? in[2].at[j] <= 0 : a.forward.relu & (affine(x, j) <= 0);
      const R g = shut ? 0 : in[1].at[j];
      passed.at[j] = g;
      sums[0][j] += g;
      sums[1][j] = fma(g, x, sums[1][j]);
    }
    if (kResidual) walker.store(a.grad_residual, at, passed);
  };
  walker.each_row(false, a.forward.in, a.grad_out, kResidual ? a.forward.out : nullptr,
                  kResidual ? a.grad_residual : nullptr, add);
  walker.leave_sums(sums, partial);
}

// `terms` is (2, channels): the offsets, then the slopes.
template <typename T, int N>
ROW_KERNEL propagate(const Backward a, const Walker<T, N> walker, const Real<T>* terms) {
  using R = Real<T>;
  const Affine<T, N> affine(a.forward, walker);
  R offset[N], slope[N];
#pragma unroll
  for (int j = 0; j < N; j++) {
    const int c = min(walker.channel() + j, walker.channels - 1);
    offset[j] = terms[c], slope[j] = terms[walker.channels + c];
  }
  walker.each_row(true, a.forward.in, a.grad_out, nullptr, a.grad_in,
                  [&](int64_t at, const auto* in) {
                    Pack<R, N> grad;
#pragma unroll
                    for (int j = 0; j < N; j++) {
                      const R x = affine.centred(in[0], j);
                      R g = a.forward.relu & (affine(x, j) <= 0) ? 0 : in[1].at[j];
                      if (a.own_statistics) g -= fma(x, slope[j], offset[j]);
                      grad.at[j] = g * affine.scale[j];
                    }
                    walker.store(a.grad_in, at, grad);
                  });
}

// Adds up `sums` over a finishing block's lanes, for each of its channels.
template <int kCount>
__device__ void add_lanes(double (&sums)[kCount]) {
  __shared__ double staged[kCount][kFinishLanes * kFinishChannels / 32][kFinishChannels];
  const int rank = threadIdx.y * kFinishChannels + threadIdx.x;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    for (int mask = kFinishChannels; mask < 32; mask *= 2)
      sums[i] += __shfl_xor_sync(kFullWarp, sums[i], mask);
    if (rank % 32 < kFinishChannels) staged[i][rank / 32][threadIdx.x] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    sums[i] = 0;
    for (const auto& warp : staged[i]) sums[i] += warp[threadIdx.x];
  }
}

__global__ void finish_moments(const Statistics a, const moments* __restrict__ partial,
                               int slices) {
  const int c = blockIdx.x * kFinishChannels + threadIdx.x;
  const auto add_slices = [&](moments total) {
#pragma unroll 4
    for (int64_t slice = threadIdx.y; slice < slices && c < a.channels; slice += kFinishLanes) {
      add_moments(&total, partial[slice * a.channels + c]);
    }
    double sums[] = {total.count, total.sum, total.squares};
    add_lanes(sums);
    return moments{sums[0], total.centre, sums[1], sums[2]};
  };
  const moments total = add_slices(about_mean(add_slices({})));
  if (threadIdx.y == 0 && c < a.channels) finish_statistics(&a, c, total);
}

template <typename R>
__global__ void finish_terms(const Backward a, const R* partial, int slices, R* terms) {
  const int c = blockIdx.x * kFinishChannels + threadIdx.x, channels = a.forward.channels;
  double sums[2] = {};
#pragma unroll 4
  for (int64_t slice = threadIdx.y; slice < slices && c < channels; slice += kFinishLanes) {
    for (int which = 0; which < 2; which++)
      sums[which] += partial[(slice * 2 + which) * channels + c];
  }
  add_lanes(sums);
  if (threadIdx.y != 0 || c >= channels) return;
  const gradient_terms found = finish_gradients(&a, c, sums[0], sums[1]);
  terms[c] = found.offset;
  terms[channels + c] = found.slope;
}

Shape finish_shape(int64_t channels) {
  return {blocks_for(channels, kFinishChannels), {kFinishChannels, kFinishLanes}};
}

// Calls `run(walker, shape)` with the widest packs that `arrays` allow.
template <typename Run>
pcops_status with_walker(pcops_context* ctx, pcops_dtype dtype, int64_t rows, int64_t channels,
                         pcops_row_mask mask, std::initializer_list<const void*> arrays, Run run) {
  const auto shape = [&](int pack) {
    const int64_t packs = channels / pack;
    const unsigned tiles = blocks_for(packs, kMaxPacks), across = blocks_for(packs, tiles);
    const unsigned down = kThreads / across;
    const unsigned resident = device_info(ctx).multiprocessors * kBlocksPerMultiprocessor;
    const unsigned slices =
        pcops_clamp(resident / tiles, 1, blocks_for(rows, down * kRowsInFlight));
    return Shape{{slices, tiles}, {across, down}};
  };
  return with_floating(ctx, dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kPack = 16 / sizeof(T);
    bool packed = channels % kPack == 0;
    for (const void* array : arrays) packed &= aligned(array, 16);
    return packed ? run(Walker<T, kPack>{rows, static_cast<int>(channels), mask}, shape(kPack))
                  : run(Walker<T, 1>{rows, static_cast<int>(channels), mask}, shape(1));
  });
}

template <typename T, int N>
pcops_status run(pcops_context* ctx, const Statistics& a, Walker<T, N> walker, const Shape& shape) {
  moments* partial;
  PCOPS_TRY_ALLOCATE(ctx, partial, shape.grid.x * a.channels);
  PCOPS_TRY(launch(ctx, sum_moments<T, N>, shape, a, walker, partial));
  return launch(ctx, finish_moments, finish_shape(a.channels), a, partial, shape.grid.x);
}

template <typename T, int N>
pcops_status run(pcops_context* ctx, const Forward& a, Walker<T, N> walker, const Shape& shape) {
  return launch(ctx, normalize<T, N>, shape, a, walker);
}

template <typename T, int N>
pcops_status run(pcops_context* ctx, const Backward& a, Walker<T, N> walker, const Shape& shape) {
  Real<T>* terms;
  PCOPS_TRY_ALLOCATE(ctx, terms, (shape.grid.x + 1) * 2 * a.forward.channels);
  Real<T>* partial = terms + 2 * a.forward.channels;
  PCOPS_TRY(launch(ctx, a.grad_residual ? sum_gradients<T, N, true> : sum_gradients<T, N, false>,
                   shape, a, walker, partial));
  PCOPS_TRY(launch(ctx, finish_terms<Real<T>>, finish_shape(a.forward.channels), a, partial,
                   shape.grid.x, terms));
  return launch(ctx, propagate<T, N>, shape, second_pass(&a), walker, terms);
}

}  // namespace

extern "C" pcops_status pcops_batch_statistics_cuda(pcops_context* ctx, const Statistics* a) {
  return with_walker(ctx, a->dtype, a->rows, a->channels, a->mask, {a->in},
                     [&](auto walker, const Shape& shape) { return run(ctx, *a, walker, shape); });
}

extern "C" pcops_status pcops_batch_norm_cuda(pcops_context* ctx, const Forward* a) {
  return with_walker(ctx, a->dtype, a->rows, a->channels, a->mask, {a->in, a->residual, a->out},
                     [&](auto walker, const Shape& shape) { return run(ctx, *a, walker, shape); });
}

extern "C" pcops_status pcops_batch_norm_backward_cuda(pcops_context* ctx, const Backward* a) {
  const Forward& f = a->forward;
  return with_walker(ctx, f.dtype, f.rows, f.channels, f.mask,
                     {f.in, f.out, a->grad_out, a->grad_in, a->grad_residual},
                     [&](auto walker, const Shape& shape) { return run(ctx, *a, walker, shape); });
}

}  // namespace pcops
