// Searches in float32 that give each query a thread, and keep its best entries in registers. The 32
// queries of a warp form a packet, which reads one leaf at a time: either the whole cloud in order,
// or what a shared walk of the tree finds, the queries then being close on the curve.
#include "cuda/neighbors/search.cuh"

namespace pcops {
namespace {

constexpr int kWarps = 2;

// One warp's 32 sites, in shared memory.
struct alignas(16) Leaf {
  float x[32], y[32], z[32];
  int index[32];

  __device__ void stage(Site<float> p) {
    __syncwarp();
    x[lane_index()] = p.x;
    y[lane_index()] = p.y;
    z[lane_index()] = p.z;
    index[lane_index()] = p.index;
    __syncwarp();
  }

  __device__ float dist2(Site<float> query, int i) const {
    return dist2_between(query, Site<float>{x[i], y[i], z[i]});
  }

  // Marking first and inserting afterwards lets the lanes insert different sites at the same time.
  __device__ unsigned within(Site<float> query, float limit) const {
    unsigned marks = 0;
#pragma unroll
    for (int i = 0; i < 32; i++) {
      if (dist2(query, i) <= limit) marks |= 1U << i;
    }
    return marks;
  }
};

__device__ int clamp(int index, int low, int high) { return max(low, min(index, high)); }

__device__ Neighbor<float> clamp(Neighbor<float> n, Neighbor<float> low, Neighbor<float> high) {
  if (n < high) high = n < low ? low : n;
  return high;
}

// One thread's k lowest entries, ascending, in the last k of K slots. The others hold the least
// possible entry, which nothing displaces; so do all slots of an unusable query.
template <typename Entry, int K>
struct ThreadList {
  Entry slots[K];

  __device__ ThreadList(int k, bool usable) {
#pragma unroll
    for (int j = 0; j < K; j++) slots[j] = usable && j >= K - k ? no_entry<Entry>() : Entry{};
  }

  __device__ Entry bound() const { return slots[K - 1]; }

  __device__ void insert(Entry added) {
#pragma unroll
    for (int j = K - 1; j > 0; j--) slots[j] = clamp(added, slots[j - 1], slots[j]);
    if (added < slots[0]) slots[0] = added;
  }
};

__device__ int highest_in_warp(int index) { return reduce_max(index); }

__device__ Neighbor<float> highest_in_warp(Neighbor<float> mine) {
  const unsigned bits = __float_as_uint(mine.dist2), most = reduce_max(bits);
  return {highest_in_warp(bits == most ? mine.index : 0), __uint_as_float(most)};
}

template <typename EntryType, int K>
struct Packet {
  using Entry = EntryType;
  static constexpr int kSlots = K;

  Site<float> query;
  Leaf& leaf;
  ThreadList<Entry, K> best;
  Box<float> hull;  // of the queries
  Entry worst;      // of the lanes' bounds

  __device__ Packet(Site<float> query, Leaf& leaf, int k)
      : query(query), leaf(leaf), best(k, !isnan(query.x)), worst(highest_in_warp(best.bound())) {}

  __device__ Entry bound() const { return worst; }
};

template <int K>
struct NearestPacket : Packet<Neighbor<float>, K> {
  using Args = pcops_knn_args;
  using Entry = Neighbor<float>;
  using Base = Packet<Entry, K>;
  using Base::query, Base::leaf, Base::best, Base::hull, Base::worst;
  static constexpr bool kChangesCourse = true;

  bool fresh = true;  // no leaf is taken yet, so every site is worth a try
  Site<float> leader;

  __device__ NearestPacket(const Args& args, Site<float> query, Leaf& leaf)
      : Base(query, leaf, static_cast<int>(args.k)) {}

  __device__ Prospect<Entry> assess(Box<float> box) const {
    return {{box.low.index, dist2_between(hull, box)}, priority_from(leader, box)};
  }

  __device__ bool confirm(Box<float> box) const {
    return __any_sync(kFullWarp, Entry{box.low.index, dist2_between(query, box)} < best.bound());
  }

  __device__ void take(Site<float> p) {
    leaf.stage(p);
    if constexpr (K == 1) {
      // Indices fall, so that a tie goes to the newcomer.
      float least = INFINITY;
      int place = -1;
#pragma unroll
      for (int i = 31; i >= 0; i--) {
        const float dist2 = leaf.dist2(query, i);
        if (dist2 <= least) place = i;
        least = fminf(least, dist2);
      }
      if (place >= 0) best.insert({leaf.index[place], least});
    } else if (fresh) {
      fresh = false;
#pragma unroll 4
      for (int i = 0; i < 32; i++) best.insert({leaf.index[i], leaf.dist2(query, i)});
    } else {
      for (unsigned marks = leaf.within(query, best.bound().dist2); marks != 0;) {
        const int i = 31 - __clz(static_cast<int>(marks));
        marks ^= 1U << i;
        best.insert({leaf.index[i], leaf.dist2(query, i)});
      }
    }
  }

  __device__ void visit(Site<float> p) {
    take(p);
    worst = highest_in_warp(best.bound());
    follow_worst();
  }

  // The query with the largest k-th distance decides which box is entered next. Otherwise one that
  // lies apart from the rest could be approached leaf by leaf, and take in every site on the way.
  __device__ void follow_worst() {
    const int lane = __ffs(__ballot_sync(kFullWarp, best.bound().dist2 == worst.dist2)) - 1;
    leader = {from_lane(query.x, lane), from_lane(query.y, lane), from_lane(query.z, lane)};
  }

  __device__ void run(const SearchPlan<float>& plan, int64_t b, const Cloud<float>& points) {
    if (plan.index.sites) {
      hull = Box<float>::around(query).union_in_warp();
      follow_worst();
      return walk(plan.index, b, *this);
    }
    Site<float> next = points[lane_index()];
#pragma unroll 1
    for (unsigned start = 0; start < points.length; start += 32) {
      const Site<float> p = next;
      next = points[start + 32 + lane_index()];
      take(p);
    }
  }

  static __device__ void write(Entry found, const Args& args, int64_t slot, int first) {
    write_neighbor(found, args, slot, first);
  }
};

template <int K>
struct BallPacket : Packet<int, K> {
  using Args = pcops_ball_query_args;
  using Base = Packet<int, K>;
  using Base::query, Base::leaf, Base::best, Base::hull, Base::worst;

  static constexpr bool kChangesCourse = false;

  Ball<float> ball;
  int k;
  unsigned scanned = 0;  // the lower indices are dealt with
  int hits = 0;

  __device__ BallPacket(const Args& args, Site<float> query, Leaf& leaf)
      : Base(query, leaf, static_cast<int>(args.k)), ball(args), k(static_cast<int>(args.k)) {}

  __device__ Prospect<int> assess(Box<float> box) const {
    return assess_for_ball(ball, dist2_between(hull, box), box);
  }

  __device__ bool confirm(Box<float> box) const {
    return __any_sync(kFullWarp,
                      assess_for_ball(ball, dist2_between(query, box), box).least < best.bound());
  }

  __device__ void visit(Site<float> p) {
    leaf.stage(p);
    const unsigned unseen = __ballot_sync(kFullWarp, p.index >= scanned);
    for (unsigned marks = leaf.within(query, ball.outer) & unseen; marks != 0; marks &= marks - 1) {
      const int i = __ffs(static_cast<int>(marks)) - 1;
      if (leaf.index[i] >= best.bound()) break;
      if (!ball.holds(leaf.dist2(query, i))) continue;
      best.insert(leaf.index[i]);
      hits++;
    }
    worst = highest_in_warp(best.bound());
  }

  // Reads points in order, until the balls are full or the index would be faster.
  __device__ void run(const SearchPlan<float>& plan, int64_t b, const Cloud<float>& points) {
    // The larger the cloud, the more it costs to mistake a dense ball for a sparse one.
    const unsigned probe = min(points.length / 384, 256);
    Site<float> next = points[lane_index()];
#pragma unroll 1
    do {
      if (scanned >= points.length || worst != PCOPS_NO_POINT) return;
      const Site<float> p = next;
      next = points[scanned + 32 + lane_index()];
      visit(p);
      scanned += 32;
    } while (!plan.index.sites || scanned < probe || dense(points.length));
    hull = Box<float>::around(query).union_in_warp();
    walk(plan.index, b, *this);
  }

  // Judges the balls that are not full, as one.
  __device__ bool dense(int n) const {
    const bool open = best.bound() == PCOPS_NO_POINT;
    const int balls = __popc(__ballot_sync(kFullWarp, open));
    return balls == 0 || pcops_ball_is_dense(reduce_add(open ? hits : 0),
                                             static_cast<int>(scanned) * balls, n, k);
  }

  static __device__ void write(int found, const Args& args, int64_t slot, int first) {
    args.idx[slot] = public_index(found, first);
  }
};

// How many blocks a multiprocessor should hold, by the registers that a thread's list takes.
template <typename Search>
constexpr int resident_blocks() {
  constexpr int kRegisters = Search::kSlots * sizeof(typename Search::Entry) / 4;
  if (Search::kSlots == 1) return 10;  // it measures a whole leaf at once
  return kRegisters <= 8 ? 14 : kRegisters <= 16 ? 12 : kRegisters <= 32 ? 10 : 8;
}

template <typename Search, bool kPadded>
__global__ void __launch_bounds__(32 * kWarps, resident_blocks<Search>())
    search_by_packet(typename Search::Args args, SearchPlan<float> plan, unsigned packets) {
  using Entry = typename Search::Entry;
  constexpr int K = Search::kSlots;
  __shared__ Leaf leaves[kWarps];
  // Results turn here, so that each row is written whole. The odd pitch spreads them over the
  // banks.
  __shared__ Entry results[kWarps][32][K | 1];
  assume_layout<kPadded>(args.pairs, plan);
  const pcops_clouds* queries = &args.pairs.query;
  const unsigned warp = warp_index(), lane = lane_index(), task = blockIdx.x * kWarps + warp;
  if (task >= packets) return;
  const auto b = static_cast<unsigned>(cloud_of_tile(queries, args.pairs.batch, task, 32));
  const auto start = static_cast<unsigned>(task - cloud_first_tile(queries, b, 32)) * 32;
  if (start >= cloud_rows(queries, b)) return;
  const Site<float> query = plan.query_at(args.pairs, b, start + lane);
  const Cloud<float> points(args.pairs.points, b, args.pairs.dim, plan.fault);
  Search search(args, query, leaves[warp]);
  if (__any_sync(kFullWarp, !isnan(query.x))) search.run(plan, b, points);

#pragma unroll
  for (int j = 0; j < K; j++) {
    results[warp][lane][j] = isnan(query.x) ? no_entry<Entry>() : search.best.slots[j];
  }
  __syncwarp();
  const int64_t first_row = cloud_first_row(queries, b);
  const auto m = static_cast<unsigned>(cloud_rows(queries, b));
  const auto first = static_cast<int>(cloud_first_index(&args.pairs.points, b));
  const int spare = K - static_cast<int>(args.k);
#pragma unroll 4
  for (unsigned at = lane; at < 32 * K; at += 32) {
    const unsigned place = from_lane(query.index, static_cast<int>(at / K));
    const int j = static_cast<int>(at % K);
    if (place >= m || j < spare) continue;
    Search::write(results[warp][at / K][j], args, (first_row + place) * args.k + j - spare, first);
  }
}

// Launches the kernel with the fewest slots that hold k.
template <template <int> typename Search, int K, int... kLarger, typename Args>
pcops_status launch_fitting(pcops_context* ctx, const Args& args, const SearchPlan<float>& plan) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (args.k > K) return launch_fitting<Search, kLarger...>(ctx, args, plan);
  }
  const auto packets = static_cast<unsigned>(clouds_tiles(&args.pairs.query, args.pairs.batch, 32));
  const auto kernel = clouds_are_packed(&args.pairs.query) ? search_by_packet<Search<K>, false>
                                                           : search_by_packet<Search<K>, true>;
  return launch(ctx, kernel, {blocks_for(packets, kWarps), 32 * kWarps}, args, plan, packets);
}

}  // namespace

pcops_status launch_by_packet(pcops_context* ctx, const pcops_knn_args& args,
                              const SearchPlan<float>& plan) {
  return launch_fitting<NearestPacket, 1, 3, 4, 8, kPacketNeighbors>(ctx, args, plan);
}

pcops_status launch_by_packet(pcops_context* ctx, const pcops_ball_query_args& args,
                              const SearchPlan<float>& plan) {
  return launch_fitting<BallPacket, 16, 32, kPacketBallSlots>(ctx, args, plan);
}

}  // namespace pcops
