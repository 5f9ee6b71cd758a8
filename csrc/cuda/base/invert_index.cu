// Inverts an index by a radix sort of its entries.
#include "cuda/base/invert_index.cuh"

#include "common/rows/kernels.h"
#include "cuda/base/invert_index_wave.cuh"
#include "cuda/base/sort.cuh"

namespace pcops {
namespace {

__global__ void list_entries(const GroupedIndex index, uint32_t* targets, int32_t* order,
                             const pcops_fault_flag fault) {
  const int64_t i = thread_index();
  if (i >= index.groups * index.entries) return;
  targets[i] = target_of(index, i, pcops_index_at(index.idx, i), fault);
  order[i] = static_cast<int32_t>(i);
}

__global__ void find_starts(const InverseIndex inverse, int64_t rows) {
  const int64_t row = thread_index();
  if (row <= rows) inverse.starts[row] = inverse.search(static_cast<uint32_t>(row));
}

bool can_run(pcops_kernel kernel, int64_t count, const DeviceInfo& device) {
  return kernel == CUDA_INVERT_INDEX_RADIX || fits_one_wave(count, device);
}

pcops_kernel fastest(int64_t count, const DeviceInfo& device) {
  return fits_one_wave(count, device) ? CUDA_INVERT_INDEX_ONE_WAVE : CUDA_INVERT_INDEX_RADIX;
}

}  // namespace

pcops_status invert_index(pcops_context* ctx, const GroupedIndex& index, bool with_starts,
                          InverseIndex* inverse) {
  const int64_t count = index.groups * index.entries, rows = index.groups * index.rows;
  const int64_t room = pcops_round_up(count, 64);
  if (!inverse->targets)
    PCOPS_TRY_ALLOCATE(ctx, inverse->targets, 4 * room + (with_starts ? rows + 1 : 0));
  uint32_t* unsorted_targets = inverse->targets + room;
  int32_t* unsorted_order = reinterpret_cast<int32_t*>(unsorted_targets + room);
  inverse->count = static_cast<int>(count);
  inverse->order = unsorted_order + room;
  inverse->starts = with_starts ? inverse->order + room : nullptr;
  const int key_bits = 64 - __builtin_clzll(rows | 1);
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, count, device_info(ctx));
  pcops_note_kernel(kernel);
  if (count > 0 && kernel == CUDA_INVERT_INDEX_ONE_WAVE) {
    PCOPS_TRY(sort_in_one_wave(ctx, index, *inverse, key_bits,
                               reinterpret_cast<uint2*>(unsorted_targets)));
  } else if (count > 0) {
    PCOPS_TRY(launch(ctx, list_entries, over(count), index, unsorted_targets, unsorted_order,
                     ctx->fault));
    PCOPS_TRY(sort_pairs(ctx, unsorted_targets, unsorted_order, inverse->targets, inverse->order,
                         count, 0, key_bits));
  }
  return with_starts ? launch(ctx, find_starts, over(rows + 1), *inverse, rows) : PCOPS_OK;
}

}  // namespace pcops
