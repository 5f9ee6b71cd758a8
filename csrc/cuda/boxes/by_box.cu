// The kernels in which a block takes one box through its scene's points: box query and RoI pooling.
#include "common/boxes/inside.h"
#include "cuda/base/warp.cuh"

namespace pcops {
namespace {

// Turing's shared memory holds a queue of half the length.
constexpr int kThreads = 1024, kUnroll = kCompilingForAmpere ? 4 : 2;
constexpr int kRound = kThreads * kUnroll, kQueue = 2 * kRound;

// This block's box, and a scan for the points that it holds.
template <typename T>
struct BoxScan {
  T frame[FRAME_FIELDS];
  const T* points;
  int64_t first_row, first_index, length, next = 0;

  __device__ BoxScan(const pcops_scenes& s, pcops_fault_flag fault) {
    const int64_t cloud = cloud_of_row(&s.boxes, s.batch, blockIdx.x);
    make_frame(frame, &s, blockIdx.x);
    points = CLOUD_POINTS(T, &s.points, cloud, 3);
    first_row = cloud_first_row(&s.points, cloud);
    first_index = cloud_first_index(&s.points, cloud);
    length = cloud_length(&s.points, cloud, fault);
  }

  __device__ bool done() const { return next >= length; }

  // Tests the next kRound points, calls `take(rank among them, point of the cloud)` on those
  // inside, and returns their number. Its one barrier comes before the calls.
  template <typename Take>
  __device__ int round(Take take) {
    __shared__ int counts[2][32];
    int* count = counts[next / kRound % 2];
    const int64_t mine = next + warp_index() * 32 * kUnroll + lane_index();
    next += kRound;
    T at[kUnroll][3];
#pragma unroll
    for (int u = 0; u < kUnroll; u++) {
      const T* point = points + 3 * pcops_min(mine + 32 * u, length - 1);
      at[u][0] = point[0], at[u][1] = point[1], at[u][2] = point[2];
    }
    unsigned inside[kUnroll];
    int found = 0;
#pragma unroll
    for (int u = 0; u < kUnroll; u++) {
      T local[3];
      inside[u] =
          __ballot_sync(kFullWarp, frame_holds(frame, at[u], local) && mine + 32 * u < length);
      found += __popc(inside[u]);
    }
    if (lane_index() == 0) count[warp_index()] = found;
    __syncthreads();
    const int theirs = count[lane_index()];
    if (found > 0) {
      int rank = reduce_add(lane_index() < warp_index() ? theirs : 0);
#pragma unroll
      for (int u = 0; u < kUnroll; u++) {
        if (inside[u] >> lane_index() & 1) take(rank + count_below(inside[u]), mine + 32 * u);
        rank += __popc(inside[u]);
      }
    }
    return reduce_add(theirs);
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    query_box(const pcops_box_query_args a, pcops_fault_flag fault) {
  BoxScan<T> scan(a.scenes, fault);
  int64_t* out = a.out + blockIdx.x * a.k;
  int64_t found = 0;
  while (!scan.done() && found < a.k) {
    found += scan.round([=, first = scan.first_index](int rank, int64_t i) {
      if (found + rank < a.k) out[found + rank] = first + i;
    });
  }
  __syncthreads();
  for (int64_t i = found + threadIdx.x; i < a.k; i += kThreads) {
    out[i] = a.repeat && found > 0 ? out[static_cast<int>(i) % static_cast<int>(found)] : -1;
  }
}

// Points that wait to be pooled, each as its cell above its index; and once they are sorted, the
// run that each cell takes of them.
struct Queue {
  uint64_t entries[kQueue];
  ushort2 runs[kQueue];
  int run_count;
};

// A bitonic sort in which every comparison ascends, so that entries past `count` need not exist.
__device__ void sort_entries(uint64_t* entries, int count) {
  for (int size = 2; size < 2 * count; size *= 2) {
    for (int stride = size / 2; stride > 0; stride /= 2) {
      for (int pair = threadIdx.x;; pair += kThreads) {
        const int low = 2 * pair - (pair & (stride - 1));
        if (low >= count) break;
        const int high = low ^ (stride == size / 2 ? size - 1 : stride);
        if (high >= count) continue;
        const uint64_t first = entries[low], second = entries[high];
        if (second < first) entries[low] = second, entries[high] = first;
      }
      __syncthreads();
    }
  }
}

// Finds the runs of sorted entries, cut to what each cell still takes, and enters them in `lists`.
__device__ void list_runs(const pcops_roi_pool_args& a, Queue& queue, int count, int32_t* lists,
                          int64_t first_index) {
  for (int start = threadIdx.x; start < count; start += kThreads) {
    const uint64_t cell = queue.entries[start] >> 32;
    if (start > 0 && queue.entries[start - 1] >> 32 == cell) continue;
    int length = 1;
    for (int step = kQueue / 2; step > 0; step /= 2) {
      const int last = start + length + step - 1;
      if (last < count && queue.entries[last] >> 32 == cell) length += step;
    }
    int32_t* list = lists + cell * (1 + a.max_points);
    const int32_t before = list[0];
    if (a.max_points > 0) length = min(length, static_cast<int>(a.max_points) - before);
    for (int i = 0; a.max_points > 0 && i < length; i++) {
      list[1 + before + i] = static_cast<int32_t>(first_index + uint32_t(queue.entries[start + i]));
    }
    list[0] = before + length;
    queue.runs[atomicAdd(&queue.run_count, 1)] = make_ushort2(start, length);
  }
}

// Pools the queue's points in the order of their indices, a thread for each cell and channel.
template <typename T>
__device__ void pool_queue(const pcops_roi_pool_args& a, const BoxScan<T>& scan, Queue& queue,
                           int count) {
  const int64_t first_cell = blockIdx.x * roi_cells(&a);
  if (threadIdx.x == 0) queue.run_count = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const uint64_t cell = frame_cell(scan.frame, scan.points + 3 * queue.entries[i], a.cells);
    queue.entries[i] |= cell << 32;
  }
  __syncthreads();
  sort_entries(queue.entries, count);
  list_runs(a, queue, count, a.lists + first_cell * (1 + a.max_points), scan.first_index);
  __syncthreads();
  const auto channels = static_cast<unsigned>(a.channels);
  for (unsigned item = threadIdx.x; item < queue.run_count * channels; item += kThreads) {
    const ushort2 run = queue.runs[item / channels];
    const uint64_t* entries = queue.entries + run.x;
    const int64_t at = (first_cell + int64_t(entries[0] >> 32)) * channels + item % channels;
    const T* feats = static_cast<const T*>(a.feats) + scan.first_row * channels + item % channels;
    T result = static_cast<T*>(a.pooled)[at];
    int32_t winner = a.mean ? 0 : a.winners[at];
#pragma unroll 4
    for (int i = 0; i < run.y; i++) {
      const int64_t point = uint32_t(entries[i]);
      const T value = __ldg(feats + point * channels);
      const bool beats = roi_beats(value, result, winner);
      result = a.mean ? result + value : beats ? value : result;
      winner = beats ? static_cast<int32_t>(scan.first_index + point) : winner;
    }
    static_cast<T*>(a.pooled)[at] = result;
    if (!a.mean) a.winners[at] = winner;
  }
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    pool_box(const pcops_roi_pool_args a, pcops_fault_flag fault) {
  extern __shared__ uint64_t shared[];
  Queue& queue = *reinterpret_cast<Queue*>(shared);
  const int64_t cells = roi_cells(&a), values = cells * a.channels, width = 1 + a.max_points;
  int32_t* lists = a.lists + blockIdx.x * cells * width;
  T* pooled = static_cast<T*>(a.pooled) + blockIdx.x * values;
  for (int64_t cell = threadIdx.x; cell < cells; cell += kThreads) lists[cell * width] = 0;
  for (int64_t i = threadIdx.x; i < values; i += kThreads) {
    pooled[i] = 0;
    if (!a.mean) a.winners[blockIdx.x * values + i] = -1;
  }

  BoxScan<T> scan(a.scenes, fault);
  while (!scan.done()) {
    int count = 0;
    while (!scan.done() && count + kRound <= kQueue) {
      count +=
          scan.round([&queue, count](int rank, int64_t i) { queue.entries[count + rank] = i; });
    }
    if (count > 0) pool_queue(a, scan, queue, count);
  }

  __syncthreads();
  for (int64_t cell = threadIdx.x / 8; a.mean && cell < cells; cell += kThreads / 8) {
    const int32_t count = lists[cell * width];
    for (int64_t c = threadIdx.x % 8; count > 1 && c < a.channels; c += 8) {
      pooled[cell * a.channels + c] /= static_cast<T>(count);
    }
  }
}

unsigned boxes_of(const pcops_scenes& s) {
  return static_cast<unsigned>(clouds_rows(&s.boxes, s.batch));
}

}  // namespace

extern "C" pcops_status pcops_box_query_cuda(pcops_context* ctx, const pcops_box_query_args* a) {
  return with_real(ctx, a->scenes.dtype, [&](auto real) {
    return launch(ctx, query_box<decltype(real)>, {boxes_of(a->scenes), kThreads}, *a, ctx->fault);
  });
}

extern "C" pcops_status pcops_roi_pool_cuda(pcops_context* ctx, const pcops_roi_pool_args* a) {
  const size_t bytes = device_info(ctx).ampere ? sizeof(Queue) : sizeof(Queue) / 2 + alignof(Queue);
  const Shape shape = {boxes_of(a->scenes), kThreads, bytes};
  return with_real(ctx, a->scenes.dtype, [&](auto real) {
    return launch(ctx, pool_box<decltype(real)>, shape, *a, ctx->fault);
  });
}

}  // namespace pcops
