// Inverts an index by a radix sort of its entries.
#include "cuda/base/invert_index.cuh"

#include "cuda/base/sort.cuh"

namespace pcops {
namespace {

__global__ void list_entries(const GroupedIndex index, uint32_t* targets, int32_t* order,
                             const pcops_fault_flag fault) {
  const int64_t i = thread_index();
  if (i >= index.groups * index.entries) return;
  const int64_t row = pcops_checked_index(pcops_index_at(index.idx, i), index.rows, fault);
  const uint32_t group = static_cast<uint32_t>(i) / static_cast<uint32_t>(index.entries);
  targets[i] =
      static_cast<uint32_t>(row < 0 ? index.groups * index.rows : group * index.rows + row);
  order[i] = static_cast<int32_t>(i);
}

__global__ void find_starts(const InverseIndex inverse, int64_t rows) {
  const int64_t row = thread_index();
  if (row <= rows) inverse.starts[row] = inverse.search(static_cast<uint32_t>(row));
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
  if (count > 0) {
    PCOPS_TRY(launch(ctx, list_entries, over(count), index, unsorted_targets, unsorted_order,
                     ctx->fault));
    PCOPS_TRY(sort_pairs(ctx, unsorted_targets, unsorted_order, inverse->targets, inverse->order,
                         count, 0, 64 - __builtin_clzll(rows | 1)));
  }
  return with_starts ? launch(ctx, find_starts, over(rows + 1), *inverse, rows) : PCOPS_OK;
}

}  // namespace pcops
