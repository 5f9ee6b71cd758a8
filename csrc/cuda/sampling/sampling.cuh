// What the sampling kernels share: keys, their reductions, and a cloud with its starts.
#pragma once

#include "common/sampling/starts.h"
#include "cuda/base/cloud.cuh"

namespace pcops::sampling {

// The next sample is the point with the largest key: the bits of its distance above its `order`,
// the complement of its index. A point that cannot be taken has distance 0, order 0 and so key 0.
template <typename T>
using Key = std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>;
template <typename T>
constexpr int kKeyWords = sizeof(T) / 4 + 1;
template <typename T>
__device__ unsigned top_word(T distance) {
  return bits_of(distance) >> (8 * sizeof(T) - 32);
}

__device__ inline unsigned order_of(int index) { return ~static_cast<unsigned>(index); }
template <typename T>
__device__ Key<T> key_of(T distance, unsigned order) {
  return Key<T>{bits_of(distance)} << 32 | order;
}
template <typename T>
__device__ T distance_in(Key<T> key) {
  return from_bits(static_cast<Bits<T>>(key >> 32));
}
// -1 for key 0.
template <typename K>
__device__ int index_of(K key) {
  return static_cast<int>(~static_cast<unsigned>(key));
}

// The block's dynamic shared memory. Left to itself, the compiler would work out the address again
// at each use, from a slow special register.
template <typename T>
__device__ T* shared_as() {
  extern __shared__ __align__(128) char shared[];
  return static_cast<T*>(
      __cvta_shared_to_generic(static_cast<unsigned>(uniform(__cvta_generic_to_shared(shared)))));
}

template <typename T>
struct alignas(16) Point {
  T x, y, z;
  T nearest;  // the squared distance to the nearest sample
};

template <typename T>
__device__ T dist2(const Point<T>& p, const Point<T>& q) {
  return squared_norm(p.x - q.x, p.y - q.y, p.z - q.z);
}

template <typename T>
__device__ bool is_finite(const T* point, int dims) {
  bool finite = true;
  for (int c = 0; c < dims; c++) finite &= isfinite(point[c]);
  return finite;
}

constexpr unsigned kUnused = ~0U;

struct Deal;
struct DealRules;

struct Job {
  sampling_args args;
  pcops_clouds clouds, outputs;
  pcops_fault_flag fault;
  // Null unless there are several starts, which an earlier kernel has then copied to `args.out`.
  unsigned* first_use;  // (rows,): a point's first position among the starts, or kUnused
  int* opened;          // (batch,): how many were copied
  Deal* deal;           // null unless packed clouds may need teams
};

template <typename T>
struct SampledCloud : Cloud<T> {
  using Cloud<T>::dim, Cloud<T>::length, Cloud<T>::row;

  int64_t* out;
  const unsigned* first_use;
  int64_t base;  // what `out` adds to a point's index within the cloud
  int samples;
  int opened;  // the number of samples that the starts supply
  int only_start = -1;

  __device__ SampledCloud(const Job& job, int64_t b, bool writes)
      : Cloud<T>(job.clouds, b, job.args.dims, job.fault),
        out(job.args.out + cloud_first_row(&job.outputs, b)),
        first_use(job.first_use ? job.first_use + cloud_first_row(&job.clouds, b) : nullptr),
        base(cloud_first_index(&job.clouds, b)),
        samples(cloud_rows(&job.outputs, b)) {
    if (first_use) {
      opened = job.opened[b];
      return;
    }
    if (sampling_start_count(&job.args) == 1) {
      only_start = sampling_start(&job.args, b, 0, length, job.fault);
    }
    opened = samples > 0 && only_start >= 0 && is_finite(row(only_start), dim);
    if (opened && writes && threadIdx.x == 0) put(0, only_start);
  }

  __device__ void put(int m, int index) const { out[m] = base + index; }
  __device__ int sample(int m) const { return static_cast<int>(out[m] - base); }
  __device__ int start(int s) const { return first_use ? sample(s) : only_start; }
  __device__ bool is_start(int i) const {
    return first_use ? first_use[i] != kUnused : i == only_start;
  }

  // For up to three dimensions.
  __device__ Point<T> point(int i) const { return {PCOPS_XYZ(row(i), dim), INFINITY}; }
  __device__ bool is_free(int i, const Point<T>& p) const {
    return isfinite(p.x) && isfinite(p.y) && isfinite(p.z) && !is_start(i);
  }

  __device__ void pad_from(int count) const {
#pragma unroll 1
    for (unsigned m = count + threadIdx.x; m < samples; m += blockDim.x) out[m] = -1;
  }
};

inline Shape block_per_cloud(int64_t batch, int64_t threads) {
  return {static_cast<unsigned>(batch),
          static_cast<unsigned>(pcops_clamp(pcops_round_up(threads, 32), 32, 1024))};
}

// If the job has several starts, fills its `first_use` and `opened`, and the first samples.
pcops_status copy_starts(pcops_context* ctx, Job& job);

// For any job.
DealRules streamed_rules(const sampling_args& a);
pcops_status sample_streamed(pcops_context* ctx, const Job& job);

// For up to three dimensions and kMostResident points. Turing's shared memory holds half of them.
template <typename T>
constexpr int kMostResident = 16384 / sizeof(T);
inline int most_resident(const DeviceInfo& device, pcops_dtype dtype) {
  return (dtype == PCOPS_F64 ? kMostResident<double> : kMostResident<float>) /
         (device.ampere ? 1 : 2);
}
pcops_status sample_in_registers(pcops_context* ctx, const Job& job);

// The same for those packed clouds that the deal calls small, which have at most `limit` points.
int resident_limit(const DeviceInfo& device, const sampling_args& a);
pcops_status sample_small_in_registers(pcops_context* ctx, const Job& job, int limit);

// For up to three dimensions, and clouds that are not all empty. Leaves out small packed clouds.
constexpr int kLeastRoundsPoints = 1024;  // for each block of a team
constexpr int kMostRoundsBlocks = 102;    // in a team
int blocks_per_cloud(const DeviceInfo& device, const sampling_args& a);
pcops_status sample_in_rounds(pcops_context* ctx, const Job& job);

}  // namespace pcops::sampling
