#include <cstdlib>
#include <cub/block/block_radix_sort.cuh>

#include "cuda/curve.cuh"
#include "cuda/sort.cuh"

namespace pcops {

float knob(const char* name, float otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

namespace {

constexpr int kGroup = 32 * 32;  // the sites under one box of level 1
constexpr int kKeyThreads = 256, kKeysPerThread = 2;

__device__ float lowest_in_warp(float x) {
  // Flipping the magnitude of a negative float makes its bits order as it does.
  const auto flip = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  return __int_as_float(flip(__reduce_min_sync(kFullWarp, flip(__float_as_int(x)))));
}

__device__ double lowest_in_warp(double x) {
  for (int mask = 16; mask > 0; mask /= 2) x = fmin(x, __shfl_xor_sync(kFullWarp, x, mask));
  return x;
}

template <typename T>
struct Box {
  Site<T> low, high;

  static __device__ Box empty() {
    return {{INFINITY, INFINITY, INFINITY, PCOPS_NO_POINT}, {-INFINITY, -INFINITY, -INFINITY, 0}};
  }

  // Stores the union of the warp's boxes as box `i` of `level`.
  __device__ void store_union(const SpatialIndex<T>& index, int64_t b, int level, int i) const {
    const Box all = {
        {lowest_in_warp(low.x), lowest_in_warp(low.y), lowest_in_warp(low.z),
         __reduce_min_sync(kFullWarp, low.index)},
        {-lowest_in_warp(-high.x), -lowest_in_warp(-high.y), -lowest_in_warp(-high.z), 0}};
    if (lane_index() != 0) return;
    index.low[b * index.boxes + index.start[level] + i] = all.low;
    index.high[b * index.boxes + index.start[level] + i] = all.high;
  }
};

// For one warp: sites 32 * leaf and on, and their box.
template <typename T>
__device__ void fill_leaf(const SpatialIndex<T>& index, int64_t b, int leaf, Site<T> p) {
  if (leaf >= index.count[0]) return;
  index.sites[(b * index.count[0] + leaf) * 32 + lane_index()] = p;
  (isnan(p.x) ? Box<T>::empty() : Box<T>{p, p}).store_union(index, b, 0, leaf);
}

// For one warp: box `i` of `level`, from its children.
template <typename T>
__device__ void fill_box(const SpatialIndex<T>& index, int64_t b, int level, int i) {
  if (i >= index.count[level]) return;
  const int child = i * 32 + lane_index();
  const int64_t at = b * index.boxes + index.start[level - 1] + child;
  const Box<T> box =
      child < index.count[level - 1] ? Box<T>{index.low[at], index.high[at]} : Box<T>::empty();
  box.store_union(index, b, level, i);
}

// Sorts words that hold a key above the point's index.
template <typename T>
__global__ void __launch_bounds__(kGroup)
    index_small_cloud(pcops_clouds clouds, int dim, pcops_fault_flag fault, SpatialIndex<T> index) {
  constexpr int kItems = kSmallCloud / kGroup, kIndexBits = 12;
  static_assert(kSmallCloud == 1 << kIndexBits);
  using Sort = cub::BlockRadixSort<uint32_t, kGroup, kItems>;
  __shared__ typename Sort::TempStorage storage;
  __shared__ Grid<T> grid;
  const int64_t b = blockIdx.x;
  const Cloud<T> cloud(clouds, b, dim, fault);
  grid.fit(cloud);
  uint32_t words[kItems];
#pragma unroll
  for (int j = 0; j < kItems; j++) {
    const uint32_t i = threadIdx.x * kItems + j;
    words[j] = grid.template key<uint32_t>(cloud[i], 32 - kIndexBits) << kIndexBits | i;
  }
  Sort(storage).SortBlockedToStriped(words, kIndexBits, 32);
  const int warp = static_cast<int>(threadIdx.x / 32);
  Site<T> sites[kItems];
#pragma unroll
  for (int j = 0; j < kItems; j++) sites[j] = cloud[words[j] % kSmallCloud];
#pragma unroll
  for (int j = 0; j < kItems; j++) fill_leaf(index, b, j * 32 + warp, sites[j]);
  __syncthreads();
  fill_box(index, b, 1, warp);
}

template <typename T, typename Key>
__global__ void __launch_bounds__(kKeyThreads)
    assign_keys(pcops_clouds clouds, int dim, pcops_fault_flag fault, unsigned blocks_per_cloud,
                int key_bits, Key* keys, int32_t* indices) {
  __shared__ Grid<T> grid;
  const int64_t b = blockIdx.x / blocks_per_cloud;
  const Cloud<T> cloud(clouds, b, dim, fault);
  grid.fit(cloud);
#pragma unroll 1
  for (unsigned i = blockIdx.x % blocks_per_cloud * kKeyThreads + threadIdx.x; i < clouds.size;
       i += blocks_per_cloud * kKeyThreads) {
    keys[b * clouds.size + i] =
        static_cast<Key>(b) << key_bits | grid.template key<Key>(cloud[i], key_bits);
    indices[b * clouds.size + i] = static_cast<int32_t>(i);
  }
}

template <typename T>
__global__ void __launch_bounds__(kGroup)
    fill_groups(pcops_clouds clouds, int dim, pcops_fault_flag fault, const int32_t* order,
                SpatialIndex<T> index) {
  const int64_t b = blockIdx.x / index.count[1];
  const int group = static_cast<int>(blockIdx.x % index.count[1]);
  const int place = group * kGroup + static_cast<int>(threadIdx.x);
  const Cloud<T> cloud(clouds, b, dim, fault);
  fill_leaf(index, b, place / 32,
            cloud[place < clouds.size ? order[b * clouds.size + place] : place]);
  __syncthreads();
  if (threadIdx.x < 32) fill_box(index, b, 1, group);
}

template <typename T>
__global__ void __launch_bounds__(kGroup) fill_upper_levels(SpatialIndex<T> index) {
#pragma unroll
  for (int level = 2; level < SpatialIndex<T>::kLevels; level++) {
    for (int i = static_cast<int>(threadIdx.x / 32); i < index.count[level]; i += 32) {
      fill_box(index, blockIdx.x, level, i);
    }
    __syncthreads();
  }
}

int bits_to_count(int64_t count) { return count <= 1 ? 0 : 64 - __builtin_clzll(count - 1); }

template <typename T, typename Key>
pcops_status sort_along_curve(pcops_context* ctx, const pcops_clouds& clouds, int64_t batch,
                              int dim, int key_bits, int32_t** order) {
  const int64_t count = batch * clouds.size;
  char* memory = nullptr;
  PCOPS_SCRATCH(ctx, memory, 2 * count * static_cast<int64_t>(sizeof(Key) + sizeof(int32_t)));
  Key* keys = reinterpret_cast<Key*>(memory);
  int32_t* indices = reinterpret_cast<int32_t*>(keys + 2 * count);
  *order = indices + count;
  const unsigned blocks =
      pcops_min(blocks_for(clouds.size, kKeyThreads * kKeysPerThread),
                pcops_ceil_div(16 * int64_t{device_info(ctx).multiprocessors}, batch));
  PCOPS_TRY(launch(ctx, assign_keys<T, Key>, {static_cast<unsigned>(blocks * batch), kKeyThreads},
                   clouds, dim, ctx->fault, blocks, key_bits, keys, indices));
  return sort_pairs(ctx, keys, indices, keys + count, *order, count, 0,
                    key_bits + bits_to_count(batch));
}

template <typename T>
pcops_status index_large_clouds(pcops_context* ctx, const pcops_clouds& clouds, int64_t batch,
                                int dim, const SpatialIndex<T>& index) {
  // Scans are surfaces, which leave most cells empty: a side of about 2 √n parts their points.
  const int batch_bits = bits_to_count(batch),
            needed = 3 * bits_to_count(clouds.size) / 2 + (int)knob("BITS", 3);
  const int key_bits = static_cast<int>(pcops_round_up(batch_bits + needed, 8)) - batch_bits;
  int32_t* order = nullptr;
  PCOPS_TRY(
      batch_bits + key_bits <= 32 && needed <= 30
          ? (sort_along_curve<T, uint32_t>(ctx, clouds, batch, dim, min(key_bits, 30), &order))
          : (sort_along_curve<T, uint64_t>(ctx, clouds, batch, dim, key_bits, &order)));
  PCOPS_TRY(launch(ctx, fill_groups<T>, {static_cast<unsigned>(batch * index.count[1]), kGroup},
                   clouds, dim, ctx->fault, order, index));
  if (index.top < 2) return PCOPS_OK;
  return launch(ctx, fill_upper_levels<T>, {static_cast<unsigned>(batch), kGroup}, index);
}

// Whether an index repays its building, beside letting every query read its whole cloud.
bool worth_indexing(const pcops_cloud_pairs& pairs) {
  const int64_t n = pairs.points.size, distances = pairs.batch * pairs.query.size * n;
  if (n > 0 && knob("INDEX", -1) >= 0) return knob("INDEX", -1);
  if (n <= kSmallCloud) return n > 256 && distances > 8'000'000;
  return n > 16384 || distances > 40'000'000;
}

}  // namespace

template <typename T>
pcops_status build_index(pcops_context* ctx, const pcops_clouds& clouds, int64_t batch, int dim,
                         SpatialIndex<T>* index) {
  *index = {};
  int64_t count = clouds.size;
  for (int level = 0; level < SpatialIndex<T>::kLevels; level++) {
    if (count > 32) index->top = level;
    count = pcops_ceil_div(count, 32);
    index->start[level] = index->boxes;
    index->count[level] = static_cast<int>(count);
    // Even counts keep each level on a boundary of 32 bytes.
    index->boxes += static_cast<int>(pcops_round_up(count, 2));
  }
  const int64_t sites = batch * index->count[0] * 32, boxes = batch * index->boxes;
  PCOPS_SCRATCH(ctx, index->sites, sites + 2 * boxes);
  index->low = index->sites + sites;
  index->high = index->low + boxes;
  if (clouds.size > kSmallCloud) return index_large_clouds(ctx, clouds, batch, dim, *index);
  return launch(ctx, index_small_cloud<T>, {static_cast<unsigned>(batch), kGroup}, clouds, dim,
                ctx->fault, *index);
}

template <typename T>
pcops_status plan_indexes(pcops_context* ctx, const pcops_cloud_pairs& pairs, SearchPlan<T>* plan) {
  // Scattered queries cost little until a cloud outgrows the L2 cache.
  const int64_t kUncached = knob("UNCACHED", 1 << 20);
  if (!worth_indexing(pairs)) return PCOPS_OK;
  const int dim = static_cast<int>(pairs.dim);
  PCOPS_TRY(build_index(ctx, pairs.points, pairs.batch, dim, &plan->index));
  if (pcops_is_self_search(&pairs)) {
    plan->queries = plan->index;
  } else if (pcops_min(pairs.points.size, pairs.query.size) > kUncached) {
    PCOPS_TRY(build_index(ctx, pairs.query, pairs.batch, dim, &plan->queries));
  }
  return PCOPS_OK;
}

template pcops_status plan_indexes(pcops_context*, const pcops_cloud_pairs&, SearchPlan<float>*);
template pcops_status plan_indexes(pcops_context*, const pcops_cloud_pairs&, SearchPlan<double>*);

}  // namespace pcops
