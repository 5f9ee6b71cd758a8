// Writes each row's segment from the segments' offsets.
//
// Variants: any
#include "cpu/base/simd.h"
#include "cpu/rows/segments.h"
#include "pcops/rows.h"

pcops_status PCOPS_VARIANT(pcops_segment_index)(pcops_context* ctx,
                                                const pcops_segment_index_args* a) {
  const grouping groups = {
      .entries = a->rows, .segments = a->segments, .ptr = a->ptr, .partial = a->partial};
  segment_list list;
  PCOPS_TRY(pcops_list_segments(ctx, &groups, &list));
  for (int64_t segment = -1, row = 0; a->out && segment <= a->segments; segment++) {
    const int64_t end = segment < a->segments ? list.starts[segment + 1] : a->rows;
    for (; row < end; row++) a->out[row] = segment < a->segments ? (int32_t)segment : -1;
  }
  return PCOPS_OK;
}
