// Sums over sliding windows, a run of them to a thread.
#pragma once

#include "cuda/base/runtime.cuh"

namespace pcops {

constexpr int kRun = 8;

// A term's number. As wide as a pointer, so that constants added to it become a load's offset.
using Term = ptrdiff_t;

template <int kCount>
using Count = std::integral_constant<int, kCount>;

// The windows of one part share their middle, so each is the middle and a suffix before it, plus a
// prefix after it. That needs `block` to be at least kPart - 1.
template <int kPart, int kBatch, typename Sum, int kFields, typename Add>
__device__ __forceinline__ void sum_parts(Sum (&sums)[kRun][kFields], int block, Add add) {
  const Term end = block;
#pragma unroll
  for (int first = 0; first < kRun; first += kPart) {
    Sum before[kFields] = {}, after[kFields] = {};
    // The middle goes in batches of up to kBatch, 2 or 4, whose loads are in flight together.
    Term middle = kPart - 1;
    const auto add_middle = [&](auto count) {
#pragma unroll
      for (int i = 0; i < count; i++) add(middle + (first + i), before);
      middle += count;
    };
#pragma unroll 1
    while (kPart == kRun && kBatch == 4 && int(middle) + 4 <= block) add_middle(Count<4>{});
#pragma unroll 1
    while (int(middle) + 2 <= block) add_middle(Count<2>{});
    if (int(middle) < block) add_middle(Count<1>{});
#pragma unroll
    for (int i = kPart - 1; i >= 0; i--) {
      if (i < kPart - 1) add(first + i, before);
#pragma unroll
      for (int f = 0; f < kFields; f++) sums[first + i][f] = before[f];
    }
#pragma unroll
    for (int i = 1; i < kPart; i++) {
      add(end + (first + i - 1), after);
#pragma unroll
      for (int f = 0; f < kFields; f++) sums[first + i][f] += after[f];
    }
  }
}

// sums[i] covers terms i to i + block - 1, where `add(j, fields)` adds term j to each field. No sum
// is ever subtracted: a large term, or a NaN, reaches only the windows that hold it.
template <int kBatch = 4, typename Sum, int kFields, typename Add>
__device__ __forceinline__ void sum_run(Sum (&sums)[kRun][kFields], int block, Add add) {
  if (block >= 7) {
    sum_parts<8, kBatch>(sums, block, add);
  } else if (block >= 3) {
    sum_parts<4, kBatch>(sums, block, add);
  } else {
    sum_parts<1, kBatch>(sums, block, add);
  }
}

// The same for one field of terms that lie `stride` apart.
template <typename Sum>
__device__ __forceinline__ void sum_run(Sum (&sums)[kRun], int block, const Sum* terms,
                                        int stride) {
  Sum fields[kRun][1];
  sum_run(fields, block, [&](int j, Sum* sum) { *sum += terms[j * stride]; });
#pragma unroll
  for (int i = 0; i < kRun; i++) sums[i] = fields[i][0];
}

template <typename T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return reinterpret_cast<T*>(bytes);
}

}  // namespace pcops
