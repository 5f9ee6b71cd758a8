// Brute-force sampling, which takes one sample at a time. Each block of a team measures a run of
// the cloud, and they exchange their best keys.
#include "cuda/sampling/exchange.cuh"

namespace pcops::sampling {
namespace {

constexpr int kThreads = 1024;

template <typename T>
struct KeyMessage {
  unsigned words[kKeyWords<T>];
};

// The largest key of a team, for each step in turn.
template <typename T>
struct TeamMax {
  Key<T> (*tops)[kThreads / 32];  // two, used alternately, so that each use needs one barrier
  Exchange<KeyMessage<T>> exchange;
  int half = 0;

  __device__ Key<T> over_block(Key<T> key) {
    return block_max(key, tops[half ^= 1], blockDim.x / 32);
  }

  __device__ Key<T> operator()(Key<T> key) {
    key = over_block(key);
    if (!exchange.packets) return key;
    exchange.round++;
    KeyMessage<T> message;
    memcpy(&message, &key, sizeof message);
    if (threadIdx.x == 0) exchange.send(exchange.first, message);
    __syncwarp();
    for (int at = threadIdx.x; at < exchange.total; at += blockDim.x) {
      message = exchange.receive(at);
      Key<T> other = 0;
      memcpy(&other, &message, sizeof message);
      key = other > key ? other : key;
    }
    return over_block(key);
  }
};

// Rows are read kWidth coordinates at a time. A width of 3 means three dimensions in all.
template <int kWidth, typename T>
__device__ T dist2_between(const T* p, const T* q, int dims) {
  if constexpr (kWidth == 3) {
    return squared_norm(p[0] - q[0], p[1] - q[1], p[2] - q[2]);
  } else {
    T sum = 0;
#pragma unroll 4
    for (int c = 0; c < dims; c += kWidth) {
      const auto a = *reinterpret_cast<const Pack<T, kWidth>*>(p + c),
                 b = *reinterpret_cast<const Pack<T, kWidth>*>(q + c);
      for (int k = 0; k < kWidth; k++) sum = fma(a.at[k] - b.at[k], a.at[k] - b.at[k], sum);
    }
    return sum;
  }
}

// Measures every point against every sample. One that cannot be taken has a negative distance.
template <int kWidth, typename T>
__device__ void sample_cloud(const SampledCloud<T>& cloud, const Team& team,
                             T* __restrict__ nearest, TeamMax<T> team_max) {
  const int dims = kWidth == 3 ? 3 : cloud.dim;
  const T* __restrict__ points = cloud.data;
  const int run = ((cloud.length + team.size - 1) / team.size + 31) / 32 * 32;
  const int first = team.rank * run + threadIdx.x, end = min((team.rank + 1) * run, cloud.length);
  const auto row = [&](int64_t i) { return points + i * dims; };
  // A point is finite if its distance to itself is a number.
  const auto is_free = [&](int i) {
    return (dist2_between<kWidth>(row(i), row(i), dims) == 0) & !cloud.is_start(i);
  };
  Key<T> best = 0;
  for (int i = first; cloud.opened == 0 && best == 0 && i < end; i += blockDim.x) {
    if (is_free(i)) best = key_of<T>(INFINITY, order_of(i));
  }
  int count = 0;
  while (count < cloud.samples) {
    const int sample = count < cloud.opened ? cloud.start(count) : index_of(team_max(best));
    if (sample < 0) break;
    if (count >= cloud.opened && team.rank == 0 && threadIdx.x == 0) cloud.put(count, sample);
    if (++count == cloud.samples) break;
    T top = -1;
    int at = -1;
    const auto lower = [&](auto nearest_before) {
#pragma unroll(kWidth == 3 ? 4 : 1)
      for (int i = first; i < end; i += blockDim.x) {
        const T lowered = fmin(nearest_before(i), dist2_between<kWidth>(row(i), row(sample), dims));
        const T d = i == sample ? -1 : lowered;
        nearest[i] = d;
        at = d > top ? i : at;
        top = fmax(top, d);
      }
    };
    if (count == 1) {
      lower([&](int i) -> T { return is_free(i) ? INFINITY : -1; });
    } else {
      lower([&](int i) { return nearest[i]; });
    }
    best = at < 0 ? 0 : key_of(top, order_of(at));
  }
  if (team.rank == 0) cloud.pad_from(count);
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    sample_all_pairs(const Job job, int team_size, T* distances, uint4* packets) {
  __shared__ Key<T> tops[2][kThreads / 32];
  __shared__ int next_cloud;
  Exchange<KeyMessage<T>>::clear(job, packets, 1);
  for_each_team(job, team_size, next_cloud, [&](const Team& team) {
    sample_cloud<kWidth>(SampledCloud<T>(job, team.cloud, team.rank == 0), team,
                         distances + cloud_first_row(&job.clouds, team.cloud),
                         TeamMax<T>{tops, {packets, 1, team, 1}});
  });
}

// `points` is about how many each block will measure.
template <typename T>
pcops_status launch_all_pairs(pcops_context* ctx, const Job& job, int team_size, int64_t points,
                              T* distances) {
  // Two clouds share a multiprocessor only while all that run at once still fit in the cache.
  constexpr int64_t kMostPairedPoints = 8192;
  constexpr int kWidth = 16 / sizeof(T);
  const sampling_args& a = job.args;
  const DeviceInfo device = device_info(ctx);
  const int64_t blocks = team_size == kAsDealt ? dealt_blocks(device) : a.batch * team_size;
  const bool paired = blocks > device.multiprocessors && points <= kMostPairedPoints;
  Shape shape = block_per_cloud(blocks, pcops_min(points, paired ? kThreads / 2 : kThreads));
  shape.cooperative = team_size != 1;
  uint4* packets = nullptr;
  if (shape.cooperative)
    PCOPS_TRY_ALLOCATE(ctx, packets, blocks * Exchange<KeyMessage<T>>::room(1));
  const bool wide = a.dims % kWidth == 0 && aligned(a.points, 16);
  const auto kernel = a.dims == 3 ? sample_all_pairs<T, 3>
                      : wide      ? sample_all_pairs<T, kWidth>
                                  : sample_all_pairs<T, 1>;
  return launch(ctx, kernel, shape, job, team_size, distances, packets);
}

}  // namespace

// A team pays once one block would take twice as long over a step as an exchange does. Rows of more
// than four coordinates cost more than their bytes, since a warp's reads are far apart.
DealRules streamed_rules(const sampling_args& a) {
  constexpr int kShortRows = 16'384, kCoordinates = 20'000, kLeastTeam = 8;
  const int alone = a.dims <= 4 ? kShortRows : pcops_max(kCoordinates / a.dims, 64);
  return {alone, alone, 0, static_cast<int>(pcops_max(alone / kLeastTeam, 32)), kMostDealtBlocks};
}

pcops_status sample_streamed(pcops_context* ctx, const Job& job) {
  const sampling_args& a = job.args;
  const DealRules rules = streamed_rules(a);
  const int multiprocessors = device_info(ctx).multiprocessors;
  const bool large = a.n > rules.small_limit;
  return with_real(ctx, a.dtype, [&](auto zero) {
    decltype(zero)* distances;
    PCOPS_TRY_ALLOCATE(ctx, distances, clouds_rows(&job.clouds, a.batch));
    if (!clouds_are_packed(&job.clouds)) {
      const int size =
          large ? pcops_clamp(multiprocessors / a.batch, 1, a.n / rules.least_points) : 1;
      return launch_all_pairs(ctx, job, size, pcops_ceil_div(a.n, size), distances);
    }
    if (job.deal) PCOPS_TRY(launch_all_pairs(ctx, job, kAsDealt, a.n, distances));
    const int64_t usual = a.batch > multiprocessors ? 2 * a.rows / a.batch : a.n;
    return launch_all_pairs(ctx, job, 1, pcops_min(usual, pcops_min(a.n, rules.small_limit)),
                            distances);
  });
}

}  // namespace pcops::sampling
