// Sampling in rounds, with one exchange between a cloud's blocks for many samples.
//
// Distances only fall. So if the candidates are all the points with keys above some threshold,
// sampling among them alone is exact for as long as the chosen keys stay above it. A round is:
//   offer     each block lists its best points, and the threshold that they reach
//   exchange  every block reads every list, and keeps what reaches the highest threshold
//   accept    every block finds the same run of samples among those candidates, in parallel
//   lower     each block applies them to its share
#include <cooperative_groups.h>

#include <cmath>

#include "cuda/sampling_share.cuh"

namespace pcops::sampling {
namespace {

constexpr int kMaxBlocks = 128;   // for one cloud
constexpr int kOffers = 768;      // from all of them, thresholds included
constexpr int kCandidates = 256;  // the best offers, among which samples are sought
constexpr int kBins = 256;
constexpr int kTeam = kThreads / 128;  // the lanes that compare one candidate with the others

template <typename T>
constexpr int kKeyWords = sizeof(T) / 4 + 1;

template <typename T, int kCount>
struct List {
  Point<T> points[kCount];
  Key<T> keys[kCount];
  int slots[kCount];  // -1 for another block's point

  __device__ void put(int at, const Point<T>& point, Key<T> key, int slot) {
    points[at] = point, keys[at] = key, slots[at] = slot;
  }
};

template <typename T>
struct Space {
  union {
    SortSpace sort;
    List<T, kOffers> offers;
    Point<T> hits[kWarps][kHits];
  };
  List<T, kCandidates> ranked;
  Point<T> samples[kCandidates];
  Box<T> boxes[kWarps][kBuckets / kWarps];
  Pack<int, kBins / 32> bins[kKeyWords<T>][32];
  int blockers[kCandidates];
  Key<T> top_keys[kWarps];
  unsigned top_words[kWarps];
  int2 runs[kCandidates / 32];  // of each 32 candidates: how many are samples, and if the last
  Bits<T> floor;                // the least distance that a sample of this round may have
  int offered, kept;
};

// An offer in flight. Each 16 bytes arrive whole and carry the round's number, so that a reader
// needs no fence and no flag, and an exchange costs one trip through memory.
template <typename T>
struct Offer {
  T x, y, z;
  unsigned key[kKeyWords<T>];
  int slot;
};
template <typename T>
constexpr int kPackets = (sizeof(Offer<T>) + 11) / 12;

struct Plan {
  int blocks;    // for each cloud
  int quota;     // the most points that a block offers
  int slots;     // the room in each share
  uint4* mail;   // (batch, 2, packets, blocks * (quota + 1)): rounds alternate between two halves
  char* shares;  // null if they fit in shared memory
};

template <typename T>
__device__ unsigned word_of(Key<T> key, int level) {
  return static_cast<unsigned>(key >> 32 * (kKeyWords<T> - 1 - level));
}

// Eight bins to an octave of the gap below the top, so that no scale need be known.
__device__ int bin_of(unsigned gap) {
  return (__float_as_int(__uint2float_rz(gap + 1)) >> 20) - (127 << 3);
}

// The widest gap whose bins hold at most `quota` points, or -1 if the ties at the top are too many.
__device__ int widest_gap(const Pack<int, kBins / 32>* bins, int quota) {
  const Pack<int, kBins / 32> own = bins[lane()];
  int sum = 0, fitting = 0;
  for (const int count : own.at) sum += count;
  int through = warp_inclusive_sum(sum) - sum;
  for (const int count : own.at) through += count, fitting += through <= quota;
  fitting = __reduce_add_sync(kFullWarp, fitting);
  return __float2int_ru(__int_as_float((fitting + (127 << 3)) << 20)) - 2;
}

// A key that the share's best point reaches, and at most `quota` points do. It is settled a word
// at a time, going on only while too many points tie. `window` is how far below the top to look.
template <typename T>
__device__ Key<T> find_threshold(const Share<T>& share, Space<T>& s, int quota, int& window) {
  constexpr int kOctave = sizeof(T) == 4 ? 1 << 23 : 1 << 20;
  const unsigned own_top = word_of<T>(key_of(share.top, 0), 0);
  Key<T> prefix = 0;
#pragma unroll
  for (int level = 0; level < kKeyWords<T>; level++) {
    const int shift = 32 * (kKeyWords<T> - 1 - level);
    const auto visit_words = [&](unsigned least_top, auto function) {
      share.visit(own_top >= least_top, [&](int slot, T nearest) {
        const Key<T> key = key_of(nearest, shift == 0 ? share.orders[slot] : 0);
        if ((key ^ prefix) >> shift >> 32 == 0 || level == 0) function(word_of<T>(key, level));
      });
    };
    unsigned top = level == 0 ? own_top : 0;
    if (level > 0) visit_words(word_of<T>(prefix, 0), [&](unsigned word) { top = max(top, word); });
    top = block_max(top, s.top_words);
    const unsigned depth = min(level == 0 ? window : INT_MAX - 1, top);
    visit_words(level == 0 ? top - depth : word_of<T>(prefix, 0), [&](unsigned word) {
      if (top - word <= depth) atomicAdd(s.bins[level][0].at + bin_of(top - word), 1);
    });
    __syncthreads();
    if (const int widest = widest_gap(s.bins[level], quota); widest >= 0) {
      const unsigned gap = min(static_cast<unsigned>(widest), depth);
      if (level == 0) window = min(3 * gap + kOctave / 512, 2 * kOctave);
      prefix |= Key<T>{top - gap} << shift;
      break;
    }
    prefix |= Key<T>{top} << shift;
  }
  return prefix == 0 ? 1 : prefix;
}

template <typename T>
__device__ Key<T> offer(const Share<T>& share, Space<T>& s, int quota, int& window) {
  for (int bin = threadIdx.x; bin < kKeyWords<T> * kBins; bin += kThreads) {
    reinterpret_cast<int*>(s.bins)[bin] = 0;
  }
  if (threadIdx.x == 0) s.offered = s.kept = 0, s.floor = 0;
  const Key<T> threshold = find_threshold(share, s, quota, window);
  const T least = from_bits(static_cast<Bits<T>>(threshold >> 32));
  share.visit(share.top >= least, [&](int slot, T nearest) {
    if (nearest < least) return;
    const Point<T> point = share.points[slot];
    const Key<T> key = key_of(nearest, share.orders[slot]);
    if (key >= threshold) s.offers.put(atomicAdd(&s.offered, 1), point, key, slot);
  });
  __syncthreads();
  return threshold;
}

__device__ void store_packet(uint4* to, uint4 v) {
  asm volatile(
      "{ .reg .b128 p; .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};"
      "mov.b128 p, {a, b}; st.relaxed.gpu.global.b128 [%0], p; }" ::"l"(to),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

__device__ uint4 load_packet(const uint4* from) {
  uint4 v;
  asm volatile(
      "{ .reg .b128 p; .reg .b64 a, b; ld.relaxed.gpu.global.b128 p, [%4];"
      "mov.b128 {a, b}, p; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "l"(from)
      : "memory");
  return v;
}

template <typename T>
__device__ void send(uint4* to, int stride, unsigned round, const Offer<T>& offer) {
  unsigned words[kPackets<T>][3] = {};
  memcpy(words, &offer, sizeof offer);
  for (int p = 0; p < kPackets<T>; p++) {
    store_packet(to + p * stride, {words[p][0], words[p][1], words[p][2], round});
  }
}

template <typename T>
__device__ Offer<T> receive(const uint4* from, int stride, unsigned round) {
  unsigned words[kPackets<T>][3];
  for (bool arrived = false; !arrived;) {
    arrived = true;
    for (int p = 0; p < kPackets<T>; p++) {
      const uint4 packet = load_packet(from + p * stride);
      words[p][0] = packet.x, words[p][1] = packet.y, words[p][2] = packet.z;
      arrived &= packet.w == round;
    }
  }
  Offer<T> offer;
  memcpy(&offer, words, sizeof offer);
  return offer;
}

// Replaces the block's offers by the cloud's. A block cannot get two rounds ahead of another, so
// the half of the mail that it overwrites has been read.
template <typename T>
__device__ void exchange(Space<T>& s, Key<T> threshold, uint4* mail, const Plan& plan, int block,
                         unsigned round) {
  constexpr int kThreshold = -1, kEach = (kOffers + kThreads - 1) / kThreads;
  const int each = plan.quota + 1, total = plan.blocks * each;
  mail += round % 2 * kPackets<T> * total;
  if (const int at = threadIdx.x; at < each) {
    const bool real = at < s.offered;
    const Point<T> p = real ? s.offers.points[at] : Point<T>{};
    const Key<T> key = real ? s.offers.keys[at] : threshold;
    Offer<T> offer = {p.x, p.y, p.z, {}, real ? s.offers.slots[at] : kThreshold};
    memcpy(offer.key, &key, sizeof offer.key);
    send(mail + block * each + at, total, round, offer);
  }
  Offer<T> offers[kEach];
  Key<T> keys[kEach] = {};
  for (int k = 0; k < kEach; k++) {
    const int at = k * kThreads + threadIdx.x;
    if (at >= total) continue;
    offers[k] = receive<T>(mail + at, total, round);
    memcpy(keys + k, offers[k].key, sizeof offers[k].key);
    if (offers[k].slot == kThreshold)
      threshold = keys[k] > threshold ? keys[k] : threshold, keys[k] = 0;
  }
  threshold = block_max(threshold, s.top_keys);
  for (int k = 0; k < kEach; k++) {
    if (keys[k] < threshold) continue;
    const Offer<T>& o = offers[k];
    const bool own = static_cast<unsigned>(k * kThreads + threadIdx.x - block * each) < each;
    s.offers.put(atomicAdd(&s.kept, 1),
                 {o.x, o.y, o.z, from_bits(static_cast<Bits<T>>(keys[k] >> 32))}, keys[k],
                 own ? o.slot : -1);
  }
  __syncthreads();
}

// Calls `function(i, member, leads)` with a team of lanes for each i below `count`.
template <typename Function>
__device__ void by_teams(int count, Function function) {
  for (int base = warp() * (32 / kTeam); base < count; base += kThreads / kTeam) {
    const int i = base + lane() / kTeam, member = lane() % kTeam;
    function(min(i, count - 1), member, member == 0 && i < count);
  }
}

template <typename T>
__device__ void rank_offers(Space<T>& s, int count) {
  by_teams(count, [&](int i, int member, bool leads) {
    const Key<T> key = s.offers.keys[i];
    int rank = 0;
#pragma unroll 8
    for (int j = member; j < count; j += kTeam) rank += s.offers.keys[j] > key;
    for (int step = 1; step < kTeam; step *= 2) rank += __shfl_xor_sync(kFullWarp, rank, step);
    if (leads && rank < kCandidates) s.ranked.put(rank, s.offers.points[i], key, s.offers.slots[i]);
  });
  __syncthreads();
}

// A candidate's blocker is the first earlier one that would lower it, or else itself. Once its
// blocker is taken it is out of the way of any sample that lies above its lowered distance.
template <typename T>
__device__ void find_blockers(Space<T>& s, int count) {
  const T last = s.ranked.points[count - 1].nearest;
  by_teams(count, [&](int i, int member, bool leads) {
    const Point<T> p = s.ranked.points[i];
    int blocker = i;
#pragma unroll 4
    for (int j = i - 1 - member; j >= 0; j -= kTeam) {
      if (dist2(p, s.ranked.points[j]) < p.nearest) blocker = j;
    }
    for (int step = 1; step < kTeam; step *= 2) {
      blocker = min(blocker, __shfl_xor_sync(kFullWarp, blocker, step));
    }
    if (!leads) return;
    s.blockers[i] = blocker;
    const T lowered = dist2(p, s.ranked.points[blocker]);
    if (blocker != i && lowered >= last) atomicMax(&s.floor, bits_of(lowered) + 1);
  });
  __syncthreads();
}

// The samples are the unblocked candidates, down to the floor or to one whose blocker is blocked.
// Leaves them in `s.samples`, writes the first `room` to `out` if given, and returns their number.
template <typename T>
__device__ int accept(Space<T>& s, int count, unsigned* orders, int64_t* out, int room) {
  const int i = threadIdx.x;
  unsigned taken = 0;
  if (i < kCandidates) {
    const int blocker = i < count ? s.blockers[i] : 0;
    const bool stops = i >= count || s.blockers[blocker] != blocker ||
                       bits_of(s.ranked.points[i].nearest) < s.floor;
    const unsigned stopping = __ballot_sync(kFullWarp, stops);
    taken = __ballot_sync(kFullWarp, blocker == i) & ~stopping & (stopping - 1);
    if (lane() == 0) s.runs[warp()] = {__popc(taken), stopping != 0};
  }
  __syncthreads();
  const int2 run = lane() < kCandidates / 32 ? s.runs[lane()] : int2{0, 1};
  const int last_run = __ffs(__ballot_sync(kFullWarp, run.y)) - 1;
  const int total = __reduce_add_sync(kFullWarp, lane() <= last_run ? run.x : 0);
  const int before = __reduce_add_sync(kFullWarp, lane() < warp() ? run.x : 0);
  if (warp() <= last_run && (taken >> lane()) % 2) {
    const int at = before + __popc(taken & lanes_below());
    s.samples[at] = s.ranked.points[i];
    if (const int slot = s.ranked.slots[i]; slot >= 0) orders[slot] = 0;
    if (out && at < room) out[at] = index_of(s.ranked.keys[i]);
  }
  __syncthreads();
  return total;
}

template <typename T>
constexpr size_t kSlotBytes = sizeof(Point<T>) + sizeof(unsigned);

template <typename T>
__global__ void __launch_bounds__(kThreads) sample_rounds(const Job job, const Plan plan) {
  extern __shared__ uint4 shared[];
  Space<T>& s = *reinterpret_cast<Space<T>*>(shared);
  const int b = blockIdx.x / plan.blocks, block = blockIdx.x % plan.blocks;
  const int letters = 2 * kPackets<T> * (plan.quota + 1);
  if (plan.blocks > 1) {
    for (int at = threadIdx.x; at < letters; at += kThreads)
      plan.mail[blockIdx.x * letters + at] = {};
    cooperative_groups::this_grid().sync();
  }

  const Cloud<T> cloud(job, b, block == 0);
  auto* points = reinterpret_cast<Point<T>*>(
      plan.shares ? plan.shares + blockIdx.x * kSlotBytes<T> * plan.slots
                  : reinterpret_cast<char*>(&s + 1));
  Share<T> share = {points, reinterpret_cast<unsigned*>(points + plan.slots), s.boxes[warp()]};
  share.fill(cloud, block, plan.blocks, s.sort);

  int count = 0, window = 1 << 24;
  for (unsigned round = 0;;) {
    int fresh = min(cloud.opened - count, kCandidates);
    if (fresh > 0) {
      __syncthreads();
      if (threadIdx.x < fresh)
        s.samples[threadIdx.x] = cloud.point(cloud.start(count + threadIdx.x));
      __syncthreads();
    } else {
      const Key<T> threshold = offer(share, s, plan.quota, window);
      if (plan.blocks > 1) {
        exchange(s, threshold, plan.mail + b * plan.blocks * letters, plan, block, ++round);
      }
      const int offers = plan.blocks > 1 ? s.kept : s.offered;
      if (offers == 0) break;
      rank_offers(s, offers);
      find_blockers(s, min(offers, kCandidates));
      fresh = accept(s, min(offers, kCandidates), share.orders,
                     block == 0 ? cloud.out + count : nullptr, cloud.samples - count);
    }
    count += min(fresh, cloud.samples - count);
    if (count == cloud.samples) break;
    share.lower(s.samples, fresh, s.hits[warp()]);
  }
  if (block == 0) cloud.pad_from(count);
}

// Candidates fall among the blocks at random, and the fullest block sets the threshold.
int quota_for(int candidates, int blocks) {
  const double mean = static_cast<double>(candidates) / blocks;
  const auto quota = static_cast<int>(std::ceil(mean + std::sqrt(1.3 * mean * std::log(blocks))));
  return std::min(quota, kOffers / blocks - 1);
}

template <typename T>
pcops_status launch_rounds(pcops_context* ctx, const Job& job) {
  const sampling_args& a = job.args;
  const DeviceInfo device = device_info(ctx);
  Plan plan = {};
  const int64_t most = pcops_clamp(device.multiprocessors / a.batch, 1, kMaxBlocks);
  plan.blocks = a.n <= 4096 ? 1 : pcops_min(pcops_ceil_div(a.n, 1024), most);
  plan.quota = quota_for(100, plan.blocks);
  plan.slots = pcops_round_up(pcops_ceil_div(a.n, plan.blocks), kLeaf);
  const int64_t blocks = a.batch * plan.blocks;
  const size_t share_bytes = plan.slots * kSlotBytes<T>;
  const bool fits = sizeof(Space<T>) + share_bytes <= static_cast<size_t>(device.shared_bytes);
  if (!fits) PCOPS_SCRATCH(ctx, plan.shares, blocks * share_bytes);
  if (plan.blocks > 1) PCOPS_SCRATCH(ctx, plan.mail, blocks * 2 * kPackets<T> * (plan.quota + 1));
  const Shape shape = {static_cast<unsigned>(blocks), kThreads,
                       sizeof(Space<T>) + (fits ? share_bytes : 0), 1, plan.blocks > 1};
  return launch(ctx, sample_rounds<T>, shape, job, plan);
}

}  // namespace

pcops_status sample_in_rounds(pcops_context* ctx, const Job& job) {
  return with_real(ctx, job.args.dtype,
                   [&](auto zero) { return launch_rounds<decltype(zero)>(ctx, job); });
}

}  // namespace pcops::sampling
