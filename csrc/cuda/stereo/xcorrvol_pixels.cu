// The second half of the correlation volume's backward pass: each pixel's gradient, gathered from
// the windows that hold it.
#include "cuda/stereo/xcorrvol_backward.cuh"

namespace pcops::xcorr {
namespace {

// The runs of the first stage overlap, and weights are expensive to compute. So if the stage takes
// one pass, they are computed beforehand, once each, into this many rows of kMaxLength. Turing has
// room for few rows of doubles.
__host__ __device__ inline int staged_rows(int block, bool doubles, bool ampere) {
  return block <= (doubles && !ampere ? kRun : kMaxLength / 2 + 1) ? kBreadth + block - 1 : 0;
}

// Tiles lie the other way round here: kBreadth padded rows, one to a lane, by `length` columns.
template <typename T, typename W>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    sum_over_holders(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                     const PartialSums out, const T* grad_volume) {
  using R = Real<T>;
  const Tiling& t = trails.tiling;
  // Right pixels pass from warp to warp through a ring of entries. Two warps reach an entry kRun
  // steps apart, and so with a barrier between them.
  W* ring = shared_memory<W>() + lane_index();
  using Weights = Pack<R, kFields>;
  Weights* after_ring = reinterpret_cast<Weights*>(shared_memory<double>() + kMaxLength * 32);
  Weights* staged = after_ring + threadIdx.x % kMaxLength;
  const int rows_staged = staged_rows(p.block, sizeof(T) == 8, kCompilingForAmpere);
  W* tile = reinterpret_cast<W*>(after_ring + rows_staged * kMaxLength);
  const auto trail = [&](int s) { return reinterpret_cast<W*>(out.sides[s]); };
  const auto ring_at = [&](int entry) -> W& { return ring[entry % kMaxLength * 32]; };
  for (int i = 0; i < kRun; i++) ring_at(run_start() + i) = {};

  const int x0 = blockIdx.x % t.across * t.length, y0 = blockIdx.x / t.across * kBreadth;
  const int x = min(x0 + run_start(), p.width + p.block), y = y0 + lane_index(),
            row = min(y, p.rows - 1);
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
      const int ahead = min(y0 + run_start() / 2 / kRun * kRun + lane_index() % kRun, p.height - 1);
      prefetch(grads[0] + (kFields + lane_index() / kRun % kFields) * area +
               int64_t{ahead} * p.width);
    }
    const unsigned rows = u == column ? p.height : 0;
    return [=, width = p.width, last = p.height - 1U](Term j) {
      Weights weights;
      const int v = min(unsigned(top + int(j)), last);
      const bool inside = unsigned(top + int(j)) < rows;
      const R own = __ldg(left + j * kStrip);
#pragma unroll
      for (int f = 0; f < kFields; f++) {
        const R grad = static_cast<R>(__ldg(strided(grads[f], v, width)));
        const R norms = fabs(own * __ldg(right[f] + j * kStrip));
        const R weight = grad * reciprocal(norms + R(XCORR_EPS));
        weights.at[f] = inside && norms != 0 ? weight : 0;
      }
      return weights;
    };
  };

  const auto stage = [&](int d) {
    constexpr int kBatch = 5;
    const int line = threadIdx.x % kMaxLength, rows = rows_staged;
    const int portion = (rows + 3) / 4, start = threadIdx.x / kMaxLength * portion;
    if (line >= t.span) return;
    const auto weights = weights_at(d, line, start);
#pragma unroll 1
    for (Term j = 0; int(j) < portion; j += kBatch) {
      Weights batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; i++) batch[i] = weights(j + i);
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        if (int(j) + i < min(portion, rows - start))
          staged[(start + j + i) * kMaxLength] = batch[i];
      }
    }
  };
  const auto adding = [](auto weights) {
    return [weights](Term j, W* sums) {
      const Weights term = weights(j);
#pragma unroll
      for (int f = 0; f < kFields; f++) sums[f] += term.at[f];
    };
  };

  W sums[2][kRun] = {};
  for (int step = 0; step < count; step++) {
    const int f = step & (t.fields - 1), d = first + step;
    if (f == 0 && rows_staged > 0) {
      stage(d);
      fill_tile<kFields>(tile, t, p.block, [&](int, int start) {
        return adding([=](Term j) { return staged[(start + j) * kMaxLength]; });
      });
    } else if (f == 0) {
      __builtin_assume(p.block > kRun);
      fill_tile<kFields, 2>(tile, t, p.block, [&](int line, int start) {
        return adding(weights_at(d, line, start));
      });
    }
    if (!has_run) continue;
    W weights[kRun];
    read_tile(weights, tile + f * t.field_size(), p.block);
    if (trails.wanted[0]) {
      const double* right = p.pixel(1, plane, row, x - d);
#pragma unroll
      for (int i = 0; i < kRun; i++)
        sums[0][i] = multiply_add(weights[i], load_as<Pixel<W>>(right + i * kStrip), sums[0][i]);
    }
    if (!trails.wanted[1]) continue;
    const double* left = p.pixel(0, plane, row, x);
#pragma unroll
    for (int i = kRun - 1; i >= 0; i--) {
      // Columns beyond the padding are copies too, and may be NaN, but no window holds them.
      const Pixel<W> pixel =
          x + i < p.width + p.block - 1 ? load_as<Pixel<W>>(left + i * kStrip) : 0;
      sums[1][i] = multiply_add(weights[i], pixel, i > 0 ? sums[1][i - 1] : W{});
    }
    W& leaving = ring_at(last_entry + step);
    if (last_entry == 0) trail(1)[trails.own(1, y, step)] = leaving + sums[1][kRun - 1];
    leaving = last_entry == 0 ? W{} : leaving + sums[1][kRun - 1];
  }

  __syncthreads();
  if (!has_run) return;
  const int64_t ends[2] = {trails.own(0, y, last_entry), trails.own(1, y, last_entry + count - 1)};
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    const int back = kRun - 1 - i;
    if (trails.wanted[0]) trail(0)[ends[0] + back * trails.rows] = sums[0][i];
    if (!trails.wanted[1] || last_entry + back == 0) continue;
    trail(1)[ends[1] + back * trails.rows] =
        ring_at(last_entry + back + count - 1) + (back > 0 ? sums[1][i] : W{});
  }
}

// Writes each padded pixel's gradient over the side's levels, which have served their purpose.
__global__ void __launch_bounds__(kThreads, 3)
    finish_pixels(const __grid_constant__ Planes p, const __grid_constant__ Trails trails,
                  const Tiling t, const __grid_constant__ PartialSums sums,
                  const __grid_constant__ Terms terms) {
  const int s = blockIdx.y, end = p.width + p.block - 1;
  const Side& side = p.sides[s];
  const int x0 = blockIdx.x % t.across * t.length - side.margin,
            y0 = blockIdx.x / t.across * kBreadth;
  if (!trails.wanted[s] || x0 >= end) return;
  const int64_t plane = blockIdx.z;
  double* tile = shared_memory<double>();
  const int x = x0 + run_start(), y = y0 + lane_index();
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
      grads[i] += part ? -held[i] * p.value(*p.pixel(s, plane, y, min(x + i, end))) : held[i];
  }
  if (!has_run || x >= end) return;
  trails.for_each<kRun>(s, p.disps, plane, y, x,
                        [&](int i, int64_t at) { grads[i] += p.value(__ldg(sums.sides[s] + at)); });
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
    double part = sum_copies(__shfl_sync(kFullWarp, y, owner), __shfl_sync(kFullWarp, x, owner),
                             lane_index(), 32);
    part = warp_sum(part);
    if (lane_index() == owner) sum = part;
  }
  if (i < area) store_element(a.grads[s], a.dtype, (p.first + blockIdx.z) * area + i, sum);
}

}  // namespace

// The ring and the staged weights.
size_t holder_bytes(const pcops_context* ctx, const pcops_xcorrvol_args& a) {
  const bool doubles = a.dtype == PCOPS_F64;
  const size_t weights =
      (doubles ? 8 : 4) * kFields * staged_rows(a.block, doubles, device_info(ctx).ampere);
  return (sizeof(double) * 32 + weights) * kMaxLength;
}

pcops_status differentiate_pixels(pcops_context* ctx, const pcops_xcorrvol_args& a,
                                  const Backward& b, unsigned planes) {
  PCOPS_TRY(with_types(ctx, a.dtype, b.p, [&](auto element, auto wide) {
    using T = decltype(element);
    return launch(ctx, sum_over_holders<T, decltype(wide)>,
                  over_tiles(b.pixels.tiling, planes, holder_bytes(ctx, a)), b.p, b.pixels, b.sums,
                  static_cast<const T*>(a.volume));
  }));
  Tiling t = b.pixels.tiling;
  t.fields = 1;
  t.across = pcops_ceil_div(b.p.sides[1].margin + a.width + a.block - 1, t.length);
  const Shape padded = {dim3(t.across * t.down, 2, planes), kThreads, t.shared_bytes()};
  PCOPS_TRY(launch(ctx, finish_pixels, padded, b.p, b.pixels, t, b.sums, b.terms));
  const dim3 grid(blocks_for(a.height * a.width, kThreads), 2, planes);
  return launch(ctx, fold_padding, {grid, kThreads}, b.p, a);
}

}  // namespace pcops::xcorr
