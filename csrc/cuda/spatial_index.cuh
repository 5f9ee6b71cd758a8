// Clouds of up to three dimensions in Hilbert order, under a tree of boxes that a warp walks.
#pragma once

#include "common/distance.h"
#include "cuda/candidates.cuh"

namespace pcops {

// A point and its index. One that is not finite, or lies past its cloud's length, has NaN for `x`.
template <typename T>
struct alignas(16) Site {
  T x, y, z;
  int index;
};

// A box of level 0 holds 32 consecutive sites, and each higher one 32 boxes of the level below.
// Its low corner's `index` is the lowest usable one inside; an empty box spans from +inf to -inf.
template <typename T>
struct SpatialIndex {
  static constexpr int kLevels = 4;

  Site<T>* sites = nullptr;  // (batch, 32 * count[0]); a permutation of each cloud, then padding
  Site<T>*low, *high;        // (batch, boxes)
  int start[kLevels], count[kLevels], boxes;
  int top;  // the highest level that is built

  __device__ const Site<T>* sites_of(int64_t b) const { return sites + b * count[0] * 32; }
};

template <typename T>
pcops_status build_index(pcops_context* ctx, const pcops_clouds& clouds, int64_t batch, int dim,
                         SpatialIndex<T>* index);

// One block builds the index of a cloud of up to this many points, in a single launch.
constexpr int kSmallCloud = 4096;

// Fewer axes are placed so that the distance rounds as one FMA per axis does.
template <typename T>
__device__ Site<T> load_site(const T* cloud, int dim, int index) {
  const T* row = cloud + int64_t{index} * dim;
  if (dim == 3) return {row[0], row[1], row[2], index};
  return {dim == 2 ? row[1] : 0, row[0], 0, index};
}

template <typename T>
__device__ bool is_finite(Site<T> p) {
  return isfinite(p.x) && isfinite(p.y) && isfinite(p.z);
}

// One cloud of a batch.
template <typename T>
struct Cloud {
  const T* data;
  int dim, length;

  __device__ Cloud(const pcops_clouds& clouds, int64_t b, int64_t dim, pcops_fault_flag fault)
      : data(static_cast<const T*>(clouds.data) + b * clouds.size * dim),
        dim(static_cast<int>(dim)),
        length(static_cast<int>(pcops_length(clouds.lengths, b, clouds.size, fault))) {}

  // Any index may be asked for; all coordinates of an unusable point are NaN.
  __device__ Site<T> operator[](unsigned index) const {
    const Site<T> unusable = {NAN, NAN, NAN, static_cast<int>(index)};
    if (index >= static_cast<unsigned>(length)) return unusable;
    const Site<T> p = load_site(data, dim, static_cast<int>(index));
    return is_finite(p) ? p : unusable;
  }
};

__device__ inline float squared_norm(float x, float y, float z) { return pcops_dist2_f32(x, y, z); }
__device__ inline double squared_norm(double x, double y, double z) {
  return pcops_dist2_f64(x, y, z);
}

template <typename T>
__device__ T dist2_between(Site<T> a, Site<T> b) {
  return squared_norm(a.x - b.x, a.y - b.y, a.z - b.z);
}

// No more than the rounded distance to any point in the box.
template <typename T>
__device__ T dist2_to_box(Site<T> q, Site<T> low, Site<T> high) {
  const auto gap = [](T at, T from, T to) { return fmax(fmax(from - at, at - to), T{0}); };
  return squared_norm(gap(q.x, low.x, high.x), gap(q.y, low.y, high.y), gap(q.z, low.z, high.z));
}

// What a search makes of a box: the least entry that it could offer, and how soon to look.
template <typename Entry>
struct Prospect {
  Entry least;
  unsigned priority;  // below 2^31, lowest first
};

// Visits the children of box `parent`, one to a lane, for as long as one could beat the bound.
template <int kLevel, typename T, typename Search>
__device__ void walk_children(const SpatialIndex<T>& index, int64_t b, int parent, Search& search) {
  constexpr unsigned kDone = ~0U;
  const int lane = lane_index(), child = parent * 32 + lane;
  decltype(search.best.bound) least{};
  unsigned turn = kDone;
  if (kLevel > index.top) {
    if (lane == 0) turn = 0;
  } else if (child < index.count[kLevel]) {
    const int64_t box = b * index.boxes + index.start[kLevel] + child;
    const auto prospect = search.assess(index.low[box], index.high[box]);
    least = prospect.least;
    turn = (prospect.priority & ~31U) | lane;
  }
  for (;;) {
    const unsigned next = __reduce_min_sync(kFullWarp, least < search.best.bound ? turn : kDone);
    if (next == kDone) return;
    if (turn == next) turn = kDone;
    const int chosen = parent * 32 + static_cast<int>(next % 32);
    if constexpr (kLevel > 0) {
      walk_children<kLevel - 1>(index, b, chosen, search);
    } else {
      search.visit(index.sites_of(b)[chosen * 32 + lane]);
    }
  }
}

// Calls `search.visit` on the sites of cloud b that `search.assess` and `search.best` leave open.
template <typename T, typename Search>
__device__ void walk(const SpatialIndex<T>& index, int64_t b, Search& search) {
  constexpr int kLast = SpatialIndex<T>::kLevels - 1;
#pragma unroll 1
  for (int root = 0; root * 32 < index.count[kLast]; root++) {
    walk_children<kLast>(index, b, root, search);
  }
}

// What a search kernel is given. Each warp takes one query at a time.
template <typename T>
struct SearchPlan {
  static constexpr int kWarps = 4;

  SpatialIndex<T> index;    // without sites if the points are to be read in order
  SpatialIndex<T> queries;  // with sites if the queries are to be taken along the curve
  int k;                    // no more than a cloud holds
  PoolStorage storage;
  pcops_fault_flag fault;
  float alpha;

  // Calls `answer(b, row, query, selector)` for each of this warp's queries.
  template <typename Selector, typename Answer>
  __device__ void for_each_query(const pcops_cloud_pairs& pairs, Answer answer) const {
    const unsigned m = pairs.query.size, rows = m * static_cast<unsigned>(pairs.batch);
    const int warp = static_cast<int>(threadIdx.x / 32);
    for (unsigned task = blockIdx.x * kWarps + warp; task < rows; task += gridDim.x * kWarps) {
      const unsigned b = task / m, place = task % m;
      const Site<T> query = queries.sites ? queries.sites_of(b)[place]
                                          : Cloud<T>(pairs.query, b, pairs.dim, fault)[place];
      answer(b, b * m + query.index, query, Selector(k, storage, pool_slot(storage, warp, kWarps)));
      __syncwarp();
    }
  }
};

template <typename T>
pcops_status plan_indexes(pcops_context* ctx, const pcops_cloud_pairs& pairs, SearchPlan<T>* plan);

float knob(const char* name, float otherwise);

// Builds what `kernel` needs and launches it.
template <typename Selector, typename T, typename Args>
pcops_status launch_search(pcops_context* ctx, void (*kernel)(Args, SearchPlan<T>),
                           const Args& args) {
  constexpr int kWarps = SearchPlan<T>::kWarps;
  SearchPlan<T> plan{};
  plan.k = static_cast<int>(pcops_clamp(args.pairs.points.size, 1, args.k));
  plan.fault = ctx->fault;
  plan.alpha = knob("ALPHA", 0.02F);
  PCOPS_TRY(plan_indexes(ctx, args.pairs, &plan));
  Shape shape = {blocks_for(args.pairs.batch * args.pairs.query.size, kWarps * (int)knob("PER", 1)),
                 32 * kWarps};
  PCOPS_TRY(plan_storage<Selector>(ctx, plan.k, kWarps, &shape, &plan.storage));
  return launch(ctx, kernel, shape, args, plan);
}

}  // namespace pcops
