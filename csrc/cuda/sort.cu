#include "cuda/sort.cuh"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

namespace pcops {
namespace {

// CUB sizes its scratch when it is given none.
template <typename Algorithm>
pcops_status with_scratch(pcops_context* ctx, int64_t count, Algorithm algorithm) {
  if (count > INT32_MAX) {
    return pcops_fail(ctx, PCOPS_INVALID_ARGUMENT, "a sort or scan takes fewer than 2^31 items");
  }
  if (count == 0) return PCOPS_OK;
  char* scratch = nullptr;
  size_t bytes = 0;
  PCOPS_TRY(check(ctx, algorithm(scratch, bytes)));
  PCOPS_SCRATCH(ctx, scratch, static_cast<int64_t>(bytes));
  return check(ctx, algorithm(scratch, bytes));
}

template <typename Key>
pcops_status sort_by(pcops_context* ctx, const Key* keys, const int32_t* values, Key* sorted_keys,
                     int32_t* sorted_values, int64_t count, int begin_bit, int end_bit) {
  return with_scratch(ctx, count, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                           static_cast<int>(count), begin_bit, end_bit,
                                           stream_of(ctx));
  });
}

}  // namespace

pcops_status sort_pairs(pcops_context* ctx, const uint32_t* keys, const int32_t* values,
                        uint32_t* sorted_keys, int32_t* sorted_values, int64_t count, int begin_bit,
                        int end_bit) {
  return sort_by(ctx, keys, values, sorted_keys, sorted_values, count, begin_bit, end_bit);
}

pcops_status sort_pairs(pcops_context* ctx, const uint64_t* keys, const int32_t* values,
                        uint64_t* sorted_keys, int32_t* sorted_values, int64_t count, int begin_bit,
                        int end_bit) {
  return sort_by(ctx, keys, values, sorted_keys, sorted_values, count, begin_bit, end_bit);
}

pcops_status exclusive_scan(pcops_context* ctx, const int32_t* terms, int32_t* sums,
                            int64_t count) {
  return with_scratch(ctx, count, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, terms, sums, static_cast<int>(count),
                                         stream_of(ctx));
  });
}

}  // namespace pcops
