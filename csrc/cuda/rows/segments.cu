// Between the two forms of segments: offsets from an index, and an index from offsets.
#include "cuda/rows/segments.cuh"

#include "cuda/base/invert_index.cuh"
#include "pcops/rows.h"

namespace pcops::rows {
namespace {

__global__ void find_segments(const Segments list, int32_t* out, const pcops_fault_flag fault) {
  const int64_t i = thread_index();
  if (i <= list.groups.segments) list.check_offset(i, fault);
  if (out == nullptr || i >= list.groups.entries) return;
  const int32_t segment = list.segment_at(static_cast<int32_t>(i));
  out[i] = segment < list.groups.segments ? segment : -1;
}

}  // namespace

pcops_status list_segments(pcops_context* ctx, const grouping& groups, Segments* list) {
  *list = {groups};
  if (groups.ptr.data != nullptr) return PCOPS_OK;
  InverseIndex sorted;
  PCOPS_TRY(invert_index(ctx, {groups.index, 1, groups.entries, groups.segments}, true, &sorted));
  list->groups.ptr = {sorted.starts, PCOPS_I32};
  list->order = sorted.order;
  list->targets = sorted.targets;
  return PCOPS_OK;
}

extern "C" pcops_status pcops_segment_index_cuda(pcops_context* ctx,
                                                 const pcops_segment_index_args* a) {
  const Segments list = {{a->rows, a->segments, {}, a->ptr, a->partial}};
  return launch(ctx, find_segments, over(pcops_max(a->out ? a->rows : 0, a->segments + 1)), list,
                a->out, ctx->fault);
}

}  // namespace pcops::rows
