// Sampling a small cloud in one block's registers, with one barrier for several samples.
//
// Lane l of every warp holds points l, l + 32, ...: a column. Each column's furthest point is a
// candidate, and the largest runner-up bounds all other points. Distances only fall, so sampling
// among the 32 candidates, which every warp does for itself, is exact down to that bound.
#include "cuda/sampling/teams.cuh"

namespace pcops::sampling {
namespace {

constexpr int kWarps = 4;  // one for each scheduler, since more would repeat the same choices
constexpr int kThreads = 32 * kWarps;
constexpr unsigned kLaneBits = 31;

template <typename Best, typename T>
struct BestTwo {
  Best best;
  T second;
};

template <typename T>
using ColumnBest = BestTwo<Key<T>, T>;

template <typename T>
struct ThreadBests {
  Key<T> best[kThreads];
  T second[kThreads];
};

template <int kCount, typename T>
__device__ BestTwo<T, T> best_two(const T* distances) {
  if constexpr (kCount == 2) {
    return {fmax(distances[0], distances[1]), fmin(distances[0], distances[1])};
  } else {
    const auto a = best_two<kCount / 2>(distances),
               b = best_two<kCount / 2>(distances + kCount / 2);
    return {fmax(a.best, b.best), fmax(fmin(a.best, b.best), fmax(a.second, b.second))};
  }
}

template <typename T>
__device__ ColumnBest<T> merge(const ColumnBest<T>& a, const ColumnBest<T>& b) {
  const T loser = fmin(distance_in<T>(a.best), distance_in<T>(b.best));
  return {a.best > b.best ? a.best : b.best, fmax(loser, fmax(a.second, b.second))};
}

// The best of this lane's column. Another barrier must pass before `bests` is used again.
template <typename T, int kHeld>
__device__ ColumnBest<T> column_best(const T (&nearest)[kHeld], ThreadBests<T>& bests) {
  const auto [top, second] = best_two<kHeld>(nearest);
  int at = kHeld - 1;
#pragma unroll
  for (int k = kHeld - 2; k >= 0; k--) at = nearest[k] == top ? k : at;
  bests.best[threadIdx.x] = key_of(top, order_of(at * kThreads + threadIdx.x));
  bests.second[threadIdx.x] = second;
  __syncthreads();
  const auto of_warp = [&](int w) {
    return ColumnBest<T>{bests.best[32 * w + lane_index()], bests.second[32 * w + lane_index()]};
  };
  static_assert(kWarps == 4);
  return merge<T>(merge<T>(of_warp(0), of_warp(1)), merge<T>(of_warp(2), of_warp(3)));
}

// Once every distance is 0, the points that are left follow in order. Returns the new count.
template <typename T>
__device__ int take_duplicates(const SampledCloud<T>& cloud, Point<T>* points, int count) {
  __syncthreads();
#pragma unroll 1
  for (int m = threadIdx.x; m < count; m += kThreads) points[cloud.sample(m)].nearest = 0;
  __syncthreads();
#pragma unroll 1
  for (int i = lane_index(); i - lane_index() < cloud.length && count < cloud.samples; i += 32) {
    const bool free = points[i].nearest > 0;
    const unsigned lanes = __ballot_sync(kFullWarp, free);
    const int at = count + count_below(lanes);
    if (free && warp_index() == 0 && at < cloud.samples) cloud.put(at, i);
    count += __popc(lanes);
  }
  return count;
}

template <typename T, int kHeld>
__device__ __forceinline__ void sample_cloud(const SampledCloud<T>& cloud) {
  auto* bests = shared_as<ThreadBests<T>>();  // two, for alternate rounds
  // By index. `nearest` stays infinite here, or 0 for a point that cannot be taken.
  auto* points = reinterpret_cast<Point<T>*>(bests + 2);
#pragma unroll 4
  for (int i = threadIdx.x; i < kHeld * kThreads; i += kThreads) {
    const Point<T> p = i < cloud.length ? cloud.point(i) : Point<T>{};
    points[i] = {p.x, p.y, p.z, i < cloud.length && cloud.is_free(i, p) ? p.nearest : 0};
  }
  __syncthreads();
  Point<T> held[kHeld];
  T nearest[kHeld];
#pragma unroll
  for (int k = 0; k < kHeld; k++) {
    held[k] = points[k * kThreads + threadIdx.x];
    nearest[k] = held[k].nearest;
  }
  const auto lower = [&](const Point<T> sample) {
#pragma unroll
    for (int k = 0; k < kHeld; k++) nearest[k] = fmin(nearest[k], dist2(held[k], sample));
  };

  const int samples = uniform(cloud.samples);
  int count = 0;
#pragma unroll 1
  for (const int opened = uniform(cloud.opened); count < opened; count++) {
    lower(points[cloud.start(count)]);
  }
#pragma unroll 1
  for (int half = 0; count < samples; half ^= 1) {
    const ColumnBest<T> column = column_best(nearest, bests[half]);
    const int index = index_of(column.best);
    const Point<T> candidate = points[index];
    const unsigned bound = warp_max(top_word(column.second)) | kLaneBits;
    const Key<T> best = warp_max(column.best);
    if (best >> 32 == 0) break;
    T distance = distance_in<T>(column.best);
    Point<T> sample = points[index_of(best)];
    int winner = index_of(best) % 32, taken_as = -1;
    // After the first sample, one 32-bit maximum finds the winner: each lane offers its distance's
    // top word with the low five bits replaced by its lane. The winner is certain only if no other
    // lane agrees with it in the remaining bits (own ^ top is 0 or at least 32), and if it is above
    // every runner-up. Otherwise the round ends, and the next one compares whole keys.
    bool certain;
#pragma unroll 1
    do {
      taken_as = winner == lane_index() ? count : taken_as;
      distance = fmin(distance, dist2(candidate, sample));
      const unsigned own = (top_word(distance) & ~kLaneBits) | lane_index(), top = warp_max(own);
      lower(sample);
      winner = top & kLaneBits;
      sample = {__shfl_sync(kFullWarp, candidate.x, top), __shfl_sync(kFullWarp, candidate.y, top),
                __shfl_sync(kFullWarp, candidate.z, top)};
      certain = __all_sync(kFullWarp, ((own ^ top) - 1 >= kLaneBits) & (top > bound));
    } while ((++count < samples) & certain);
    if (taken_as >= 0 && warp_index() == 0) cloud.put(taken_as, index);
  }
  if (count < samples) cloud.pad_from(take_duplicates(cloud, points, count));
}

// Holds as few points in each thread as the cloud allows, from kLeast to kMost.
template <typename T, int kLeast, int kMost>
__device__ __forceinline__ void sample_by_length(const SampledCloud<T>& cloud) {
  if constexpr (kLeast < kMost) {
    if (uniform(cloud.length) > kLeast * kThreads) {
      return sample_by_length<T, 2 * kLeast, kMost>(cloud);
    }
  }
  sample_cloud<T, kLeast>(cloud);
}

// Without the bound of one block, the compiler saves registers by updating one point after another.
template <typename T, int kLeast, int kMost>
__global__ void __launch_bounds__(kThreads, 1) sample_resident(const Job job) {
  if (is_dealt(job, blockIdx.x) || cloud_rows(&job.outputs, blockIdx.x) == 0) return;
  sample_by_length<T, kLeast, kMost>(SampledCloud<T>(job, blockIdx.x, true));
}

template <typename T, int kLeast, int kMost>
pcops_status launch_resident(pcops_context* ctx, const Job& job, int points = kMost * kThreads) {
  const size_t bytes = 2 * sizeof(ThreadBests<T>) + points * sizeof(Point<T>);
  return launch(ctx, sample_resident<T, kLeast, kMost>,
                {static_cast<unsigned>(job.args.batch), kThreads, bytes}, job);
}

template <typename T, int kHeld = 2>
pcops_status launch_padded(pcops_context* ctx, const Job& job) {
  if constexpr (kHeld * kThreads < kMostResident<T>) {
    if (job.args.n > kHeld * kThreads) return launch_padded<T, 2 * kHeld>(ctx, job);
  }
  return launch_resident<T, kHeld, kHeld>(ctx, job);
}

// A kernel for clouds up to this size is light enough for many blocks to share a multiprocessor.
constexpr int kLightCloud = 1024;

}  // namespace

pcops_status sample_in_registers(pcops_context* ctx, const Job& job) {
  return with_real(ctx, job.args.dtype,
                   [&](auto zero) { return launch_padded<decltype(zero)>(ctx, job); });
}

int resident_limit(const DeviceInfo& device, const sampling_args& a) {
  const bool crowded = a.batch > 2 * device.multiprocessors && 2 * a.rows <= kLightCloud * a.batch;
  return a.n <= kLightCloud || crowded ? kLightCloud : most_resident(device, a.dtype);
}

pcops_status sample_small_in_registers(pcops_context* ctx, const Job& job, int limit) {
  return with_real(ctx, job.args.dtype, [&](auto zero) {
    using T = decltype(zero);
    return limit <= kLightCloud
               ? launch_resident<T, 2, kLightCloud / kThreads>(ctx, job)
               : launch_resident<T, 2, kMostResident<T> / kThreads>(ctx, job, limit);
  });
}

}  // namespace pcops::sampling
