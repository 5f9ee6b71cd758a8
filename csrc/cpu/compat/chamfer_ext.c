// Writes the chamfer extension's distances and indices.
//
// Variants: any
#include "common/compat/chamfer_ext.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK = 1 << 14 };

static void match_points(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const chamfer_ext_side a = *(const chamfer_ext_side*)state;
  for (int64_t i = begin; i < end; i++) chamfer_ext_match_at(&a, (uint32_t)i);
}

pcops_status PCOPS_VARIANT(pcops_chamfer_ext_match)(pcops_context* ctx,
                                                    const chamfer_ext_matches* a) {
  for (const chamfer_ext_side* side = a->sides; side < a->sides + 2; side++) {
    pcops_parallel(ctx, side->pairs.batch * side->pairs.query.size, CHUNK, match_points,
                   (void*)side);
  }
  return PCOPS_OK;
}
