// The chamfer extension's entry point: the native searches, then a conversion.
#include "common/compat/chamfer_ext.h"

#include "api/compat/sizes.h"

PCOPS_DISPATCHER(run_chamfer_ext_match, pcops_chamfer_ext_match, chamfer_ext_matches)

pcops_status pcops_chamfer_ext_forward(pcops_context* ctx,
                                       const pcops_chamfer_ext_forward_args* args) {
  const pcops_cloud_pairs* pairs = &args->pairs;
  const pcops_cloud_pairs swapped = {pairs->batch, 3, pairs->dtype, pairs->points, pairs->query};
  int64_t first = 0, second = 0;
  PCOPS_TRY(count_slots(ctx, pairs, 1, &first));
  PCOPS_TRY(count_slots(ctx, &swapped, 1, &second));
  PCOPS_REQUIRE(ctx, pairs->dim == 3, "points must have 3 coordinates");
  if (first + second == 0) return PCOPS_OK;
  // pcops_chamfer shares the work of both searches. Its means go unread.
  int64_t* found = NULL;
  PCOPS_TRY_ALLOCATE(ctx, found, first + second + elements(pairs->batch, 3, 1));
  int64_t* unread = found + first + second;
  const pcops_chamfer_args native = {*pairs, unread, {found, found + first}, unread + pairs->batch};
  PCOPS_TRY(pcops_chamfer(ctx, &native));
  const chamfer_ext_matches work = {{{*pairs, found, args->dist2[0], args->idx[0]},
                                     {swapped, found + first, args->dist2[1], args->idx[1]}}};
  return run_chamfer_ext_match(ctx, &work, pairs->dtype);
}
