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

// The points, and then the queries unless they need no index of their own.
struct Sides {
  pcops_clouds at[2];
  int64_t batch;
  int dim;
  pcops_fault_flag fault;

  // Groups, like rows, are numbered through the batch of side 0 and then through that of side 1.
  unsigned groups_of_first, rows_of_first;

  // A group of one cloud. It may lie past the cloud's end.
  struct Place {
    int side;
    unsigned b, group, rows;
    unsigned first_word;  // of the cloud
  };

  __device__ Place locate(unsigned group) const {
    const int side = group >= groups_of_first;
    if (side) group -= groups_of_first;
    const pcops_clouds* clouds = at + side;
    const int64_t b = cloud_of_tile(clouds, batch, group, kGroup);
    return {side, static_cast<unsigned>(b),
            static_cast<unsigned>(group - cloud_first_tile(clouds, b, kGroup)),
            static_cast<unsigned>(cloud_rows(clouds, b)),
            static_cast<unsigned>((side ? rows_of_first : 0) + cloud_first_row(clouds, b))};
  }
};

template <typename T>
struct Build : Sides {
  SpatialIndex<T> index[2];
  uint64_t*
      words[2];  // one for each row. A cloud starts in the first, and each merge moves it over
  unsigned* finished;  // for each cloud, at the number of its first group: how many are filled
};

// The low bits of a word, which hold its place in a cloud that is padded to whole groups.
__device__ int index_bits(unsigned rows) {
  return 32 - __clz(static_cast<int>((rows - 1) | (kGroup - 1)));
}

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
__device__ void fill_box(Tree<T> tree, int level, unsigned i) {
  const unsigned child = i * 32 + lane_index();
  const Box<T> box =
      (child < tree.count(level - 1) ? tree.boxes_of(level - 1)[child] : Box<T>::empty())
          .union_in_warp();
  if (lane_index() == 0) tree.boxes_of(level)[i] = box;
}

// For a block, with one sorted word to a thread: a group's sites and boxes.
template <typename T>
__device__ void fill_group(const Build<T>& build, Sides::Place at, uint64_t word) {
  const Tree<T> tree = build.index[at.side].tree(at.b);
  const unsigned leaf = at.group * 32 + warp_index();
  if (leaf < tree.leaves) {
    const auto place = static_cast<unsigned>(word) & ((1U << index_bits(at.rows)) - 1);
    const Site<T> p = Cloud<T>(build.at[at.side], at.b, build.dim, build.fault)[sort_lanes(place)];
    tree.sites[leaf * 32 + lane_index()] = p;
    const Box<T> box = Box<T>::around(p).union_in_warp();
    if (lane_index() == 0) tree.boxes[leaf] = box;
  }
  if (!tree.is_built(1)) return;
  __syncthreads();
  if (threadIdx.x < 32) fill_box(tree, 1, at.group);
}

// A cloud of one group is finished here.
template <typename T>
__global__ void __maxnreg__(kGroupRegisters<T>)
    sort_groups(const __grid_constant__ Build<T> build) {
  __shared__ FittedGrid<T> grid;
  __shared__ uint64_t words[2][kGroup];
  const Sides::Place at = build.locate(blockIdx.x);
  const Cloud<T> cloud(build.at[at.side], at.b, build.dim, build.fault);
  if (at.group * kGroup >= at.rows) return;
  const unsigned place = at.group * kGroup + threadIdx.x;
  uint64_t word = place;
  if (at.rows > 32) {
    const Site<T> p = cloud[place];
    grid.fit(cloud);
    // Each axis gets as many bits as an index has, if the word has room. The grid then has as many
    // cells along an axis as there are points, so that even points on one line get separate cells.
    const int bits = index_bits(at.rows);
    words[0][threadIdx.x] = sort_lanes(grid.key(p, min(bits, (64 - bits) / 3)) << bits | place);
    __syncthreads();
#pragma unroll
    for (int round = 0; round < 5; round++) {
      const uint64_t* from = words[round % 2];
      words[1 - round % 2][merged_place<2>(from, kGroup, 32 << round, threadIdx.x)] =
          from[threadIdx.x];
      __syncthreads();
    }
    word = words[1][threadIdx.x];
  }
  if (at.rows <= kGroup) return fill_group(build, at, word);
  // The padding has sorted last.
  if (place < at.rows) build.words[0][at.first_word + place] = word;
  if (threadIdx.x == 0) build.finished[blockIdx.x] = 0;
}

// A cloud that is already one run stays where it is.
__global__ void __launch_bounds__(kMergeThreads)
    merge_runs(const __grid_constant__ Sides sides, unsigned words, unsigned run,
               const uint64_t* __restrict__ from, uint64_t* __restrict__ to) {
  const unsigned word = blockIdx.x * kMergeThreads + threadIdx.x;
  if (word >= words) return;
  const bool second = word >= sides.rows_of_first;
  const pcops_clouds* clouds = sides.at + second;
  const unsigned row = word - (second ? sides.rows_of_first : 0);
  const int64_t b = cloud_of_row(clouds, sides.batch, row);
  const auto rows = static_cast<unsigned>(cloud_rows(clouds, b));
  if (run >= rows) return;
  const auto place = static_cast<unsigned>(row - cloud_first_row(clouds, b)), first = word - place;
  to[first + merged_place<kMergeWays>(from + first, rows, run, place)] = from[word];
}

// The last block to finish in a cloud fills its upper levels.
template <typename T>
__global__ void __maxnreg__(kGroupRegisters<T>) fill_tree(const __grid_constant__ Build<T> build) {
  const Sides::Place at = build.locate(blockIdx.x);
  if (at.rows <= kGroup || at.group * kGroup >= at.rows) return;
  int merges = 0;
  for (unsigned runs = (at.rows - 1) / kGroup; runs > 0; runs /= kMergeWays) merges++;
  const unsigned place = at.group * kGroup + threadIdx.x;
  fill_group(build, at, place < at.rows ? build.words[merges % 2][at.first_word + place] : place);
  const Tree<T> tree = build.index[at.side].tree(at.b);
  if (!tree.is_built(2)) return;
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(build.finished + blockIdx.x - at.group, 1) == tree.count(1) - 1;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;
  for (int level = 2; level < Tree<T>::kLevels && tree.is_built(level); level++) {
    for (unsigned i = warp_index(); i < tree.count(level); i += 32) fill_box(tree, level, i);
    __syncthreads();
  }
}

}  // namespace

template <typename T>
pcops_status build_indexes(pcops_context* ctx, const pcops_cloud_pairs& pairs,
                           SpatialIndex<T>* points, SpatialIndex<T>* queries) {
  const int sides = queries && !pcops_is_self_search(&pairs) ? 2 : 1;
  const int64_t batch = pairs.batch;
  Build<T> build{};
  build.batch = batch;
  build.dim = static_cast<int>(pairs.dim);
  build.fault = ctx->fault;
  int64_t groups = 0, rows = 0, largest = 0, corners = 0;
  for (int side = 0; side < sides; side++) {
    SpatialIndex<T>& index = build.index[side];
    index.clouds = build.at[side] = side ? pairs.query : pairs.points;
    groups += clouds_tiles(&index.clouds, batch, kGroup);
    rows += clouds_rows(&index.clouds, batch);
    largest = pcops_max(largest, index.clouds.size);
    corners += index.site_count(batch) + 2 * index.box_count(batch);
  }
  build.groups_of_first = static_cast<unsigned>(clouds_tiles(build.at, batch, kGroup));
  build.rows_of_first = static_cast<unsigned>(clouds_rows(build.at, batch));

  const int64_t words = largest > kGroup ? rows : 0;
  char* memory = nullptr;
  PCOPS_TRY_ALLOCATE(ctx, memory,
                     corners * sizeof(Site<T>) + 2 * words * sizeof(uint64_t) + 4 * groups);
  for (int side = 0; side < sides; side++) {
    SpatialIndex<T>& index = build.index[side];
    index.sites = reinterpret_cast<Site<T>*>(memory);
    index.boxes = reinterpret_cast<Box<T>*>(index.sites + index.site_count(batch));
    memory = reinterpret_cast<char*>(index.boxes + index.box_count(batch));
  }
  build.words[0] = reinterpret_cast<uint64_t*>(memory);
  build.words[1] = build.words[0] + words;
  build.finished = reinterpret_cast<unsigned*>(build.words[1] + words);
  *points = build.index[0];
  if (queries) *queries = build.index[sides - 1];

  const Shape by_group = {static_cast<unsigned>(groups), kGroup};
  PCOPS_TRY(launch(ctx, sort_groups<T>, by_group, build));
  if (largest <= kGroup) return PCOPS_OK;
  uint64_t *from = build.words[0], *to = build.words[1];
  for (int64_t run = kGroup; run < largest; run *= kMergeWays) {
    PCOPS_TRY(launch(ctx, merge_runs, {blocks_for(words, kMergeThreads), kMergeThreads}, build,
                     static_cast<unsigned>(words), static_cast<unsigned>(run), from, to));
    std::swap(from, to);
  }
  return launch(ctx, fill_tree<T>, by_group, build);
}

template pcops_status build_indexes(pcops_context*, const pcops_cloud_pairs&, SpatialIndex<float>*,
                                    SpatialIndex<float>*);
template pcops_status build_indexes(pcops_context*, const pcops_cloud_pairs&, SpatialIndex<double>*,
                                    SpatialIndex<double>*);

}  // namespace pcops
