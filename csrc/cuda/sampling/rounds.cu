// Sampling in rounds, with one exchange between a cloud's blocks for many samples.
//
// A point's key is its distance to the nearest sample, with the lower index winning a tie. A round
// has four steps, all of fixed size and with few branches, since latency bounds it:
//
//   select    each block lists its points above a threshold key of its own   rounds_select.cuh
//   exchange  every block keeps the listed points above the highest one      rounds_exchange.cuh
//   accept    every block finds the same run of samples among the best       this file
//   lower     each block updates the distances in its partition              rounds_buckets.cuh
//
// The acceptance rule. Rank the candidates by falling key; every other point has a lower key than
// the last of them. A candidate's *blocker* is the first earlier candidate that would lower its
// distance, to lowered(i). The *floor* is just above the largest lowered(i) that is no less than
// the last candidate's distance. Go down the ranks, and stop at a candidate that lies below the
// floor or whose blocker is itself blocked. The unblocked candidates before the stop are the next
// samples, in that order.
//
// Proof. Let i be one of them, and suppose that the earlier ones were the samples so far. None of
// them lowers i, so i still has its key. Keys only fall, so later candidates and all other points
// are still below i. An earlier candidate j that was passed over has an unblocked blocker, which
// was taken, so its distance is now at most lowered(j). That is below either the last candidate's
// distance or the floor, and i reaches both. So i has the largest key. The first candidate is
// always accepted: it has no blocker, and every lowered(j) is below its distance.
//
// Example, on a line with one sample at 0:
//
//   candidate    10    9   -8    6   -3
//   distance    100   81   64   36    9
//   blocker       -   10    -   10    -
//   lowered       -    1    -   16    -
//
// The floor is just above 16, so the round takes 10 and -8 and stops at -3. Rightly so: the next
// sample is 6, whose distance of 16 beats 9.
#include "cuda/sampling/rounds_exchange.cuh"

namespace pcops::sampling {
namespace {

constexpr int kTile = kCandidates / kWarps;  // what a warp compares with all the others

template <typename T>
struct Space {
  union {
    SortSpace sort;
    SelectSpace<T> selected;
  };
  List<T, kCandidates> ranked;
  Point<T> samples[kCandidates];
  int sample_count, next_cloud;
  Hits hits[kWarps];
  // The first earlier candidate that would lower each one, or else itself.
  unsigned blockers[kCandidates];
  // The least distance that a sample may have: above that of any candidate lowered by its blocker.
  Bits<T> floor;
};

// Room for partitions.
template <typename T>
struct Slots {
  Point<T>* points;
  unsigned* orders;
};

template <typename T>
struct Plan {
  int blocks;        // for each cloud, or kAsDealt
  int shared_slots;  // a larger partition lies in `global`
  Slots<T> global;
  uint4* exchange;  // null if no cloud has several blocks
};

// Combines each of a tile's values over the warp, and gives lane l the one at l % kTile.
template <typename Reduce>
__device__ unsigned reduce_tile(const unsigned (&values)[kTile], Reduce reduce) {
  unsigned own = 0;
  for (int t = 0; t < kTile; t++) {
    const unsigned reduced = reduce(values[t]);
    if (lane_index() % kTile == t) own = reduced;
  }
  return own;
}

// Puts the best of `count` listed points in order.
template <typename T>
__device__ void rank_candidates(Space<T>& s, int count, int base) {
  const List<T, kListed>& selected = s.selected.list;
  if (threadIdx.x == 0) s.floor = 0;
#pragma unroll 1
  for (; base < count; base += kCandidates) {
    const auto tile = *reinterpret_cast<const Pack<Key<T>, kTile>*>(selected.keys + base);
    unsigned ranks[kTile] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < count; chunk += 64) {
      for (int r = 0, j = chunk + lane_index(); r < 2; r++, j += 32) {
        const Key<T> other = j < count ? selected.keys[j] : 0;
        for (int t = 0; t < kTile; t++) ranks[t] += (tile.at[t] - other) >> (8 * sizeof other - 1);
      }
    }
    const int i = base + lane_index() % kTile;
    const unsigned rank = reduce_tile(ranks, [](unsigned x) { return reduce_add(x); });
    if (lane_index() < kTile && i < count && rank < kCandidates) {
      s.ranked.put(rank, selected.points[i], selected.keys[i], selected.slots[i]);
    }
  }
  __syncthreads();
}

template <typename T>
__device__ void find_blockers(Space<T>& s, int count, int base) {
  // One maximum finds each blocker. A mark's top bit is set if candidate j lowers the distance, and
  // its other bits are ~j. The largest mark is thus the lowest j that lowers it, if there is one.
  constexpr unsigned kLowers = 1U << 31;
  const Point<T>* points = s.ranked.points;
  if (base < count) {
    Point<T> tile[kTile];
    unsigned marks[kTile];
    for (int t = 0; t < kTile; t++) {
      tile[t] = points[base + t];
      marks[t] = ~(base + t);
    }
#pragma unroll 1
    for (int chunk = base / 32; chunk >= 0; chunk--) {
      const unsigned j = 32 * chunk + lane_index();
      const Point<T> other = points[j];
      for (int t = 0; t < kTile; t++) {
        const Bits<T> change = bits_of(dist2(tile[t], other)) - bits_of(tile[t].nearest);
        marks[t] =
            max(marks[t], (static_cast<unsigned>(change >> (8 * sizeof(T) - 32)) | ~kLowers) & ~j);
      }
    }
    const unsigned i = base + lane_index() % kTile;
    const unsigned blocker = ~reduce_tile(marks, [](unsigned x) { return reduce_max(x); });
    const T lowered = dist2(points[i], points[blocker]), last = points[count - 1].nearest;
    if (lane_index() < kTile && i < count) {
      s.blockers[i] = blocker;
      if (blocker != i && lowered >= last) atomicMax(&s.floor, bits_of(lowered) + 1);
    }
  }
  __syncthreads();
}

// Applies the acceptance rule above. Lists the samples, takes them out of their partitions, writes
// the first `room` to the result from `first` on, and returns their number.
template <typename T>
__device__ int accept(Space<T>& s, int count, unsigned* orders, const SampledCloud<T>& cloud,
                      int first, int room) {
  constexpr int kChunks = kCandidates / 32;
  if (const int chunk = uniform(warp_index()); chunk < kChunks) {
    unsigned stop = count, blockers[kChunks];
    for (int r = 0; r < kChunks; r++) {
      const unsigned i = 32 * r + lane_index();
      blockers[r] = s.blockers[i] % kCandidates;
      const bool stops =
          (s.blockers[blockers[r]] != blockers[r]) | (s.ranked.keys[i] >> 32 < s.floor);
      stop = min(stop, stops ? i : kCandidates);
    }
    const int own = threadIdx.x, slot = s.ranked.slots[own], index = index_of(s.ranked.keys[own]);
    const Point<T> point = s.ranked.points[own];
    stop = reduce_min(stop);
    int total = 0, at = -1;
    for (int r = 0; r < kChunks; r++) {
      const unsigned i = 32 * r + lane_index();
      const bool taken = (blockers[r] == i) & (i < stop);
      const unsigned lanes = __ballot_sync(kFullWarp, taken);
      at = (r == chunk) & taken ? total + count_below(lanes) : at;
      total += __popc(lanes);
    }
    if (own == 0) s.sample_count = total;
    if (at >= 0) {
      s.samples[at] = point;
      if (slot >= 0) orders[slot] = 0;
      if (at < room) cloud.put(first + at, index);
    }
  }
  __syncthreads();
  return uniform(s.sample_count);
}

// Makes up to kCandidates starts, from `first` on, the samples of a round, and returns their
// number.
template <typename T>
__device__ int take_starts(Space<T>& s, const SampledCloud<T>& cloud, int first) {
  const int count = min(cloud.opened - first, kCandidates);
  __syncthreads();
  if (threadIdx.x < count) s.samples[threadIdx.x] = cloud.point(cloud.start(first + threadIdx.x));
  __syncthreads();
  return uniform(count);
}

// The most messages that a block sends in a round, which is in a team of two.
constexpr int kMostMessages = 64;
// Each block needs room in the exchange for its threshold and four candidates.
static_assert(kMostRoundsBlocks <= kListed / 5);

// How many candidates a block may list. They fall among the blocks at random and the fullest block
// sets the threshold, so the quota is the mean plus the expected excess of the largest of that many
// Poisson counts, which grows as sqrt(mean * log(blocks)). Both factors were tuned on an H100.
__device__ int quota_for(int blocks) {
  constexpr float kFill = 0.75;  // below 1, as more than kCandidates cost a second pass of ranking
  constexpr float kSpread = 1.3;
  const float mean = kFill * kCandidates / blocks;
  const int quota = __float2int_ru(mean + sqrtf(kSpread * mean * __logf(blocks)));
  return blocks == 1 ? kFill * kCandidates : min(quota, min(kListed / blocks, kMostMessages) - 1);
}

template <int kRows>
__host__ __device__ int slots_for(int points, int blocks) {
  return ((points + blocks - 1) / blocks + 32 * kRows - 1) / (32 * kRows) * (32 * kRows);
}

// The first slot in global memory of the cloud that starts at `row`. Whole leaves cost a partition
// under 128 slots, and one that does not fit in shared memory has over 1500 points: so an eighth
// more than the points is enough, without a sum over the clouds before.
__host__ __device__ int64_t global_slot(int64_t row) { return (row + row / 8) / 8 * 8; }

template <typename T, int kRows>
__device__ void sample_cloud(const Job& job, const Plan<T>& plan, const Team& team, Space<T>& s) {
  const SampledCloud<T> cloud(job, team.cloud, team.rank == 0);
  const int quota = uniform(quota_for(team.size));
  Exchange<Message<T>> exchange(plan.exchange, kMostMessages, team, quota + 1);
  Partition<T, kRows> partition;
  partition.points = reinterpret_cast<Point<T>*>(&s + 1);
  partition.orders = reinterpret_cast<unsigned*>(partition.points + plan.shared_slots);
  if (const int slots = slots_for<kRows>(cloud.length, team.size); slots > plan.shared_slots) {
    const int64_t first =
        global_slot(cloud_first_row(&job.clouds, team.cloud)) + int64_t{team.rank} * slots;
    partition.points = plan.global.points + first;
    partition.orders = plan.global.orders + first;
  }
  partition.fill(cloud, team.rank, team.size, s.sort);

  const int tile = uniform(warp_index() * kTile), samples = uniform(cloud.samples);
  int count = 0;
  for (unsigned window = ~0U;;) {
    int fresh;
    if (count < cloud.opened) {
      fresh = take_starts(s, cloud, count);
    } else {
      const Key<T> threshold = select_candidates(partition, s.selected, quota, window);
      if (team.size > 1) exchange_candidates(s.selected, threshold, exchange);
      const int selected = uniform(team.size > 1 ? s.selected.count : s.selected.own_count);
      if (selected == 0) break;
      rank_candidates(s, selected, tile);
      find_blockers(s, min(selected, kCandidates), tile);
      fresh = accept(s, min(selected, kCandidates), partition.orders, cloud, count,
                     team.rank == 0 ? samples - count : 0);
    }
    count += min(fresh, samples - count);
    if (count == samples) break;
    partition.lower(s.samples, fresh, s.hits[warp_index()]);
  }
  if (team.rank == 0) cloud.pad_from(count);
}

template <typename T, int kRows>
__global__ void __launch_bounds__(kThreads, 1) sample_rounds(const Job job, const Plan<T> plan) {
  Space<T>& s = *shared_as<Space<T>>();
  Exchange<Message<T>>::clear(job, plan.exchange, kMostMessages);
  for_each_team(job, plan.blocks, s.next_cloud,
                [&](const Team& team) { sample_cloud<T, kRows>(job, plan, team, s); });
}

template <typename T, int kRows>
pcops_status launch_rounds(pcops_context* ctx, const Job& job, int team_size) {
  constexpr int kSlotBytes = sizeof(Point<T>) + sizeof(unsigned);
  const DeviceInfo device = device_info(ctx);
  const int most = slots_for<kRows>(job.args.n, job.deal ? 1 : team_size);
  const int fitting = (device.shared_bytes - sizeof(Space<T>)) / kSlotBytes;
  Plan<T> plan = {team_size, most};
  if (most > fitting) {
    plan.shared_slots = job.deal ? fitting : 0;
    const int64_t slots = global_slot(clouds_rows(&job.clouds, job.args.batch));
    char* bytes;
    PCOPS_TRY_ALLOCATE(ctx, bytes, slots * kSlotBytes);
    plan.global.points = reinterpret_cast<Point<T>*>(bytes);
    plan.global.orders = reinterpret_cast<unsigned*>(plan.global.points + slots);
  }
  const unsigned blocks = job.deal ? dealt_blocks(device) : job.args.batch * team_size;
  if (team_size != 1) {
    PCOPS_TRY_ALLOCATE(ctx, plan.exchange, blocks * Exchange<Message<T>>::room(kMostMessages));
  }
  const size_t shared_bytes = sizeof(Space<T>) + plan.shared_slots * kSlotBytes;
  return launch(ctx, sample_rounds<T, kRows>, {blocks, kThreads, shared_bytes, team_size != 1}, job,
                plan);
}

}  // namespace

int blocks_per_cloud(const DeviceInfo& device, const sampling_args& a) {
  const int64_t most = pcops_clamp(device.multiprocessors / a.batch, 1, kMostRoundsBlocks);
  return pcops_min(pcops_ceil_div(a.n, kLeastRoundsPoints), most);
}

pcops_status sample_in_rounds(pcops_context* ctx, const Job& job) {
  const sampling_args& a = job.args;
  const DeviceInfo device = device_info(ctx);
  const int team_size = job.deal ? kAsDealt : blocks_per_cloud(device, a);
  if (a.dtype == PCOPS_F64) return launch_rounds<double, 2>(ctx, job, team_size);
  // Smaller leaves keep every warp busy on a partition with fewer than one large leaf for each.
  constexpr int kSmallPartition = 1536;
  const bool small = job.deal ? a.rows <= kSmallPartition * dealt_blocks(device)
                              : a.n <= kSmallPartition * team_size;
  return small ? launch_rounds<float, 2>(ctx, job, team_size)
               : launch_rounds<float, 4>(ctx, job, team_size);
}

}  // namespace pcops::sampling
