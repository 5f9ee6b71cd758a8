// Hard voxelization. A hash set finds each voxel's first point, its leader; a prefix sum over the
// leaders numbers the voxels; and a stable sort by that number lines up each voxel's points.
#include "common/voxels/hard.h"
#include "cuda/base/sort.cuh"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

using Args = pcops_hard_voxels_args;

constexpr int kThreads = 1024;
constexpr uint32_t kNone = 0xffffffffU;

struct Scratch {
  uint32_t* table;    // the lowest point of the cell that a slot holds
  uint32_t* leaders;  // for each point, first its cell's slot and then its leader; or kNone
  uint32_t* numbers;  // for each leader, its voxel
  uint32_t* sums;     // for each block's span of points, how many lead
  int64_t span;
  int bits;
};

template <typename T>
__device__ const T* point_at(const Args& a, int64_t i) {
  return static_cast<const T*>(a.data) + i * a.columns;
}

// A slot stores no key: every point that it ever holds lies in the same cell.
template <typename T>
__global__ void insert_points(const Args a, const Scratch s) {
  const int64_t i = thread_index();
  if (i >= a.points) return;
  const int64_t key = hard_key(&a, point_at<T>(a, i));
  const auto point = static_cast<uint32_t>(i);
  uint32_t slot = key < 0 ? kNone : hard_first_slot(key, s.bits);
  while (slot != kNone) {
    const uint32_t held = atomicCAS(&s.table[slot], kNone, point);
    if (held == kNone) break;
    if (hard_key(&a, point_at<T>(a, held)) == key) {
      if (point < held) atomicMin(&s.table[slot], point);
      break;
    }
    slot = (slot + 1) & ((1U << s.bits) - 1);
  }
  s.leaders[i] = slot;
}

__global__ void __launch_bounds__(kThreads) count_leaders(int64_t points, const Scratch s) {
  uint32_t sum = 0;
  for (int64_t step = 0; step < s.span; step += kThreads) {
    const int64_t i = blockIdx.x * s.span + step + threadIdx.x;
    const bool inside = i < points && s.leaders[i] != kNone;
    if (inside) s.leaders[i] = s.table[s.leaders[i]];
    sum += __syncthreads_count(inside && s.leaders[i] == i);
  }
  if (threadIdx.x == 0) s.sums[blockIdx.x] = sum;
}

// The sum of `value` over the threads before this one; `total` gets the whole block's.
__device__ uint32_t sum_before(uint32_t value, uint32_t* total) {
  __shared__ uint32_t sums[32];
  const uint32_t inclusive = warp_inclusive_sum(value);
  __syncthreads();
  if (lane_index() == 31) sums[warp_index()] = inclusive;
  __syncthreads();
  const uint32_t sum = sums[lane_index()];
  *total = warp_sum(sum);
  return warp_sum(lane_index() < warp_index() ? sum : 0) + inclusive - value;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) number_leaders(const Args a, const Scratch s) {
  uint32_t next = 0;
  sum_before(threadIdx.x < blockIdx.x ? s.sums[threadIdx.x] : 0, &next);
  for (int64_t step = 0; step < s.span; step += kThreads) {
    const int64_t i = blockIdx.x * s.span + step + threadIdx.x;
    const bool leads = i < a.points && s.leaders[i] == i;
    uint32_t found = 0;
    const int64_t voxel = next + sum_before(leads, &found);
    next += found;
    if (!leads) continue;
    s.numbers[i] = static_cast<uint32_t>(voxel);
    if (voxel < a.max_voxels) hard_coords(&a, point_at<T>(a, i), a.coords + voxel * a.axes);
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) {
    *a.total = static_cast<int32_t>(pcops_min(next, a.max_voxels));
  }
}

// A dropped point gets the key max_voxels, and so sorts last.
__global__ void label_points(const Args a, const Scratch s, uint32_t* keys, int32_t* points) {
  const int64_t i = thread_index();
  if (i >= a.points) return;
  const int64_t voxel = s.leaders[i] == kNone ? a.max_voxels : s.numbers[s.leaders[i]];
  a.inverse[i] = voxel < a.max_voxels ? voxel : -1;
  keys[i] = static_cast<uint32_t>(pcops_min(voxel, a.max_voxels));
  points[i] = static_cast<int32_t>(i);
}

// A team of `lanes` threads finds a voxel's run among the sorted points, and copies its start.
__global__ void list_members(const Args a, const uint32_t* keys, const int32_t* points, int lanes) {
  const int64_t voxel = thread_index() / lanes;
  if (voxel >= *a.total) return;
  int64_t first = 0;
  for (int64_t end = a.points; first < end;) {
    const int64_t middle = (first + end) / 2;
    if (keys[middle] < voxel) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  const auto is_member = [&](int64_t k) {
    return k < a.max_points && first + k < a.points && keys[first + k] == voxel;
  };
  for (int64_t k = threadIdx.x % lanes; k < a.max_points; k += lanes) {
    const bool member = is_member(k);
    a.members[voxel * a.max_points + k] = member ? points[first + k] : -1;
    if (member && !is_member(k + 1)) a.counts[voxel] = static_cast<int32_t>(k + 1);
  }
}

template <typename T>
pcops_status voxelize(pcops_context* ctx, Args a) {
  const int64_t n = a.points;
  a.max_voxels = pcops_min(a.max_voxels, n);
  Scratch s{};
  s.bits = hard_table_bits(n);
  s.span = pcops_round_up(pcops_ceil_div(n, kThreads), kThreads);
  PCOPS_TRY_ALLOCATE(ctx, s.table, (int64_t{1} << s.bits) + 4 * n + kThreads);
  s.leaders = s.table + (int64_t{1} << s.bits);
  s.numbers = s.leaders + n;
  uint32_t* keys = s.numbers + n;
  auto* points = reinterpret_cast<int32_t*>(keys + n);
  s.sums = keys + 2 * n;
  // The sort's results take the table's place.
  uint32_t* sorted_keys = s.table;
  auto* sorted_points = reinterpret_cast<int32_t*>(s.table + n);

  const Shape spans = {blocks_for(n, s.span), kThreads};
  PCOPS_TRY(fill_bytes(ctx, s.table, 0xff, sizeof *s.table << s.bits));
  PCOPS_TRY(launch(ctx, insert_points<T>, over(n), a, s));
  PCOPS_TRY(launch(ctx, count_leaders, spans, n, s));
  PCOPS_TRY(launch(ctx, number_leaders<T>, spans, a, s));
  PCOPS_TRY(launch(ctx, label_points, over(n), a, s, keys, points));
  const int key_bits = 64 - __builtin_clzll(a.max_voxels | 1);
  PCOPS_TRY(sort_pairs(ctx, keys, points, sorted_keys, sorted_points, n, 0, key_bits));
  const int lanes = a.max_points <= 8 ? 2 : 8;
  return launch(ctx, list_members, over(a.max_voxels * lanes), a, sorted_keys, sorted_points,
                lanes);
}

}  // namespace

extern "C" pcops_status pcops_hard_voxels_cuda(pcops_context* ctx, const Args* a) {
  if (a->points == 0) return fill_bytes(ctx, a->total, 0, sizeof *a->total);
  return with_real(ctx, a->dtype, [&](auto real) { return voxelize<decltype(real)>(ctx, *a); });
}

}  // namespace pcops
