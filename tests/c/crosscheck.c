// The cross-check of two index maps.
#include "harness.h"

void test_crosscheck(pcops_context* ctx) {
  const int32_t forward[] = {1, 1, -1, 0, 2, 1};
  const int64_t backward[] = {2, 0, 0, 2};
  bool* mutual = ARRAY(bool, 6);
  const pcops_crosscheck_args args = {2, 3, 2, {forward, PCOPS_I32}, {backward, PCOPS_I64}, mutual};
  CHECK(pcops_crosscheck(ctx, &args) == PCOPS_OK);
  CHECK(take_fault(ctx) == PCOPS_FAULT_INDEX);
  for (int i = 0; i < 6; i++) CHECK(mutual[i] == (i == 0 || i == 3 || i == 5));
}
