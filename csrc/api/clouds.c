// Readies packed clouds for the kernels.
#include "api/dispatch.h"
#include "common/check_ptr.h"

PCOPS_DISPATCHER(run_check_ptr, pcops_check_ptr, pcops_check_ptr_args)

static pcops_status validate(pcops_context* ctx, int64_t batch, pcops_clouds* clouds) {
  PCOPS_REQUIRE(ctx, !clouds->lengths.data, "lengths are for padded clouds: give them or ptr");
  PCOPS_REQUIRE(ctx, batch >= 0 && batch <= INT32_MAX, "B must be below 2^31");
  PCOPS_REQUIRE(ctx, clouds->rows >= 0 && clouds->rows <= INT32_MAX,
                "a batch must hold fewer than 2^31 points");
  PCOPS_REQUIRE(ctx, batch > 0 || clouds->rows == 0,
                "ptr must start at 0 and end at the number of rows, but has one entry");
  clouds->size = pcops_min(clouds->size, clouds->rows);
  PCOPS_REQUIRE(ctx, clouds->size >= 0 && batch * clouds->size >= clouds->rows,
                "max_points must be at least the size of the largest cloud");
  return PCOPS_OK;
}

pcops_status pcops_open_clouds(pcops_context* ctx, int64_t batch, pcops_clouds* first,
                               pcops_clouds* second) {
  // Two batches that share a `ptr` share its copy, and so can still be seen to be the same.
  const bool same = second && clouds_are_packed(first) && first->ptr.data == second->ptr.data &&
                    first->ptr.dtype == second->ptr.dtype && first->rows == second->rows;
  if (same) {
    PCOPS_TRY(validate(ctx, batch, second));
    first->size = pcops_min(first->size, second->size);
  }
  pcops_check_ptr_args args = {.batch = batch};
  if (clouds_are_packed(first)) args.clouds[args.count++] = first;
  if (second && clouds_are_packed(second) && !same) args.clouds[args.count++] = second;
  if (args.count == 0) return PCOPS_OK;
  for (int i = 0; i < args.count; i++) PCOPS_TRY(validate(ctx, batch, args.clouds[i]));
  PCOPS_TRY_ALLOCATE(ctx, args.sound[0], args.count * (batch + 1));
  args.sound[1] = args.sound[0] + batch + 1;
  PCOPS_TRY(run_check_ptr(ctx, &args, PCOPS_I32));
  for (int i = 0; i < args.count; i++) {
    args.clouds[i]->ptr = (pcops_indices){args.sound[i], PCOPS_I32};
  }
  if (same) {
    second->ptr = first->ptr;
    second->size = first->size;
  }
  return PCOPS_OK;
}
