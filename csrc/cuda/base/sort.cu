// The one instance of CUB's radix sort.
#include "cuda/base/sort.cuh"

#include <cub/device/device_radix_sort.cuh>

namespace pcops {

pcops_status sort_pairs(pcops_context* ctx, const uint32_t* keys, const int32_t* values,
                        uint32_t* sorted_keys, int32_t* sorted_values, int64_t count, int begin_bit,
                        int end_bit) {
  if (count > INT32_MAX) {
    return pcops_fail(ctx, PCOPS_INVALID_ARGUMENT, "a sort takes fewer than 2^31 items");
  }
  if (count == 0) return PCOPS_OK;
  char* scratch = nullptr;
  size_t bytes = 0;
  const auto sort = [&] {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                           static_cast<int>(count), begin_bit, end_bit,
                                           stream_of(ctx));
  };
  PCOPS_TRY(check(ctx, sort()));  // with no scratch, CUB only sizes it
  PCOPS_TRY_ALLOCATE(ctx, scratch, static_cast<int64_t>(bytes));
  return check(ctx, sort());
}

}  // namespace pcops
