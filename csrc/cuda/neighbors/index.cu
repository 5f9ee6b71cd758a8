// Builds the spatial index by a merge sort of 64-bit words that hold a point's key above its index.
// Words are distinct, so each finds its merged place by itself, with a binary search in every other
// run. That is more work than a radix sort, but in half the launches, which decide the time of most
// calls.
#include "cuda/neighbors/index.cuh"

#include <utility>

#include "cuda/neighbors/hilbert.cuh"

namespace pcops {
namespace {

constexpr int kGroup = 32 * 32;  // the sites under one box of level 1
constexpr int kMergeThreads = 256, kMergeWays = 4;

// A thread of a block that takes a group: in float32, few enough for two such blocks at once.
template <typename T>
constexpr int kGroupRegisters = 8 * sizeof(T);

// The queries or the points. Each cloud is padded to whole groups.
struct Side {
  pcops_clouds clouds;
  unsigned groups;  // in each cloud
  int axis_bits, index_bits;
};

// Groups are numbered through the batch of side 0, and then through that of side 1.
struct Sides {
  Side at[2];
  unsigned groups_of_first;
  int dim;
  pcops_fault_flag fault;

  struct Place {
    int side;
    unsigned b, group;
  };

  __device__ Place locate(unsigned group) const {
    const int side = group >= groups_of_first;
    if (side) group -= groups_of_first;
    return {side, group / at[side].groups, group % at[side].groups};
  }
};

template <typename T>
struct Build : Sides {
  SpatialIndex<T> index[2];
  unsigned* finished;  // for each cloud, at the number of its first group: how many are filled
};

// The place of `words[place]` once each kWays sorted runs of `run` words, a power of two, are
// merged.
template <int kWays>
__device__ unsigned merged_place(const uint64_t* words, unsigned count, unsigned run,
                                 unsigned place) {
  const uint64_t word = words[place];
  unsigned below[kWays];
#pragma unroll
  for (int way = 1; way < kWays; way++) below[way] = (place ^ way * run) & ~(run - 1);
  const auto probe = [&](unsigned step) {
#pragma unroll
    for (int way = 1; way < kWays; way++) {
      const unsigned at = below[way] + step - 1;
      // The load is unconditional, so that those of all ways are in flight together.
      below[way] += (words[min(at, count - 1)] < word) & (at < count) ? step : 0;
    }
  };
#pragma unroll 1
  for (unsigned step = run / 2; step > 0; step /= 2) probe(step);
  probe(1);
  unsigned merged = (place & ~(kWays * run - 1)) + (place & (run - 1));
#pragma unroll
  for (int way = 1; way < kWays; way++) merged += below[way] - ((place ^ way * run) & ~(run - 1));
  return merged;
}

// For one warp: box `i` of `level`, from its children, which other blocks may have written.
template <typename T>
__device__ void fill_box(const SpatialIndex<T>& index, int64_t b, int level, int i) {
  const int child = i * 32 + lane_index();
  Box<T>* boxes = index.boxes_of(b);
  const Box<T> box =
      (child < index.count[level - 1] ? boxes[index.start[level - 1] + child] : Box<T>::empty())
          .union_in_warp();
  if (lane_index() == 0) boxes[index.start[level] + i] = box;
}

// For a block, with one sorted word to a thread: a group's sites and boxes.
template <typename T>
__device__ void fill_group(const Build<T>& build, Sides::Place at, uint64_t word) {
  const Side& side = build.at[at.side];
  const SpatialIndex<T>& index = build.index[at.side];
  const int leaf = static_cast<int>(at.group * 32 + warp_index());
  if (leaf < index.count[0]) {
    const auto place = static_cast<unsigned>(word) & ((1U << side.index_bits) - 1);
    const Site<T> p = Cloud<T>(side.clouds, at.b, build.dim, build.fault)[sort_lanes(place)];
    index.sites_of(at.b)[leaf * 32 + lane_index()] = p;
    const Box<T> box = Box<T>::around(p).union_in_warp();
    if (lane_index() == 0) index.boxes_of(at.b)[leaf] = box;
  }
  if (index.top < 1) return;
  __syncthreads();
  if (threadIdx.x < 32) fill_box(index, at.b, 1, static_cast<int>(at.group));
}

// Without `sorted`, every cloud is one group, and this is the only launch.
template <typename T>
__global__ void __maxnreg__(kGroupRegisters<T>)
    sort_groups(const __grid_constant__ Build<T> build, uint64_t* sorted) {
  __shared__ FittedGrid<T> grid;
  __shared__ uint64_t words[2][kGroup];
  const Sides::Place at = build.locate(blockIdx.x);
  const Side& side = build.at[at.side];
  const Cloud<T> cloud(side.clouds, at.b, build.dim, build.fault);
  const unsigned place = at.group * kGroup + threadIdx.x;
  const Site<T> p = cloud[place];
  grid.fit(cloud);
  words[0][threadIdx.x] = sort_lanes(grid.key(p, side.axis_bits) << side.index_bits | place);
  __syncthreads();
#pragma unroll
  for (int round = 0; round < 5; round++) {
    const uint64_t* from = words[round % 2];
    words[1 - round % 2][merged_place<2>(from, kGroup, 32 << round, threadIdx.x)] =
        from[threadIdx.x];
    __syncthreads();
  }
  if (!sorted) return fill_group(build, at, words[1][threadIdx.x]);
  sorted[thread_index()] = words[1][threadIdx.x];
  if (threadIdx.x == 0) build.finished[blockIdx.x] = 0;
}

__global__ void __launch_bounds__(kMergeThreads)
    merge_runs(const __grid_constant__ Sides sides, unsigned run, const uint64_t* __restrict__ from,
               uint64_t* __restrict__ to) {
  const unsigned group = blockIdx.x / (kGroup / kMergeThreads);
  const Sides::Place at = sides.locate(group);
  const int64_t first = int64_t{group - at.group} * kGroup;
  const auto place = static_cast<unsigned>(thread_index() - first);
  const unsigned count = sides.at[at.side].groups * kGroup;
  const unsigned merged =
      run < count ? merged_place<kMergeWays>(from + first, count, run, place) : place;
  to[first + merged] = from[first + place];
}

// The last block to finish in a cloud fills its upper levels.
template <typename T>
__global__ void __maxnreg__(kGroupRegisters<T>)
    fill_tree(const __grid_constant__ Build<T> build, const uint64_t* sorted) {
  const Sides::Place at = build.locate(blockIdx.x);
  const SpatialIndex<T>& index = build.index[at.side];
  fill_group(build, at, sorted[thread_index()]);
  if (index.top < 2) return;
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(build.finished + blockIdx.x - at.group, 1) == index.count[1] - 1;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;
  for (int level = 2; level <= index.top; level++) {
    for (int i = warp_index(); i < index.count[level]; i += 32) {
      fill_box(index, at.b, level, i);
    }
    __syncthreads();
  }
}

Side plan_side(const pcops_clouds& clouds) {
  const unsigned groups = blocks_for(clouds.size, kGroup);
  const int index_bits = 64 - __builtin_clzll(int64_t{groups} * kGroup - 1);
  // Each axis gets as many bits as an index has, if the word has room. The grid then has as many
  // cells along an axis as there are points, so that even points on one line get separate cells.
  return {clouds, groups, min(index_bits, (64 - index_bits) / 3), index_bits};
}

template <typename T>
SpatialIndex<T> plan_levels(int64_t size) {
  SpatialIndex<T> index{};
  for (int level = 0; level < SpatialIndex<T>::kLevels; level++) {
    if (size > 32) index.top = level;
    size = pcops_ceil_div(size, 32);
    index.start[level] = index.box_count;
    index.count[level] = static_cast<int>(size);
    index.box_count += index.count[level];
  }
  return index;
}

}  // namespace

template <typename T>
pcops_status build_indexes(pcops_context* ctx, const pcops_cloud_pairs& pairs,
                           SpatialIndex<T>* points, SpatialIndex<T>* queries) {
  const int sides = queries && !pcops_is_self_search(&pairs) ? 2 : 1;
  Build<T> build{};
  build.dim = static_cast<int>(pairs.dim);
  build.fault = ctx->fault;
  int64_t groups = 0, runs = 0, corners = 0;
  for (int side = 0; side < sides; side++) {
    build.at[side] = plan_side(side ? pairs.query : pairs.points);
    const SpatialIndex<T>& index = build.index[side] = plan_levels<T>(build.at[side].clouds.size);
    groups += pairs.batch * build.at[side].groups;
    runs = pcops_max(runs, build.at[side].groups);
    corners += pairs.batch * (32 * int64_t{index.count[0]} + 2 * index.box_count);
  }
  build.groups_of_first = static_cast<unsigned>(pairs.batch * build.at[0].groups);

  const int64_t words = runs > 1 ? groups * kGroup : 0;
  char* memory = nullptr;
  PCOPS_TRY_ALLOCATE(ctx, memory,
                     corners * sizeof(Site<T>) + 2 * words * sizeof(uint64_t) + 4 * groups);
  for (int side = 0; side < sides; side++) {
    SpatialIndex<T>& index = build.index[side];
    index.sites = reinterpret_cast<Site<T>*>(memory);
    index.boxes = reinterpret_cast<Box<T>*>(index.sites + pairs.batch * 32 * index.count[0]);
    memory = reinterpret_cast<char*>(index.boxes + pairs.batch * index.box_count);
  }
  uint64_t *sorted = reinterpret_cast<uint64_t*>(memory), *spare = sorted + words;
  build.finished = reinterpret_cast<unsigned*>(spare + words);
  *points = build.index[0];
  if (queries) *queries = build.index[sides - 1];

  const Shape by_group = {static_cast<unsigned>(groups), kGroup};
  if (runs == 1) return launch(ctx, sort_groups<T>, by_group, build, nullptr);
  PCOPS_TRY(launch(ctx, sort_groups<T>, by_group, build, sorted));
  for (int64_t run = kGroup; run < runs * kGroup; run *= kMergeWays) {
    PCOPS_TRY(launch(ctx, merge_runs, {blocks_for(words, kMergeThreads), kMergeThreads}, build,
                     static_cast<unsigned>(run), sorted, spare));
    std::swap(sorted, spare);
  }
  return launch(ctx, fill_tree<T>, by_group, build, sorted);
}

template pcops_status build_indexes(pcops_context*, const pcops_cloud_pairs&, SpatialIndex<float>*,
                                    SpatialIndex<float>*);
template pcops_status build_indexes(pcops_context*, const pcops_cloud_pairs&, SpatialIndex<double>*,
                                    SpatialIndex<double>*);

}  // namespace pcops
