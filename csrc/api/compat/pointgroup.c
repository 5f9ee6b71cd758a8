// PointGroup's breadth-first clusters. Their order makes the search serial, so it has no kernel.
#include "api/compat/sizes.h"
#include "pcops/compat/packed.h"

// Lists the component of `seed` from `members[end]` on, and returns where it ends.
static int32_t grow(const pcops_pointgroup_cluster_args* a, pcops_fault_flag fault, bool* seen,
                    int32_t seed, int32_t end) {
  seen[seed] = true;
  a->members[end++] = seed;
  for (int32_t at = end - 1; at < end; at++) {
    const int32_t* span = a->spans + 2 * (int64_t)a->members[at];
    const int64_t first = span[0], last = first + span[1];
    if (last < first || (last > first && (first < 0 || last > a->edges))) {
      pcops_report(fault, PCOPS_FAULT_INDEX);
      continue;
    }
    for (int64_t edge = first; edge < last; edge++) {
      const int64_t next = pcops_checked_index(a->neighbors[edge], a->n, fault);
      if (next < 0 || seen[next] || a->labels[next] != a->labels[seed]) continue;
      seen[next] = true;
      a->members[end++] = (int32_t)next;
    }
  }
  return end;
}

pcops_status pcops_pointgroup_cluster(pcops_context* ctx,
                                      const pcops_pointgroup_cluster_args* args) {
  PCOPS_REQUIRE(ctx, ctx->device == PCOPS_CPU, "the tensors must be on the CPU");
  PCOPS_TRY(validate_sizes(ctx, args->n, args->edges));
  bool* seen = NULL;
  PCOPS_TRY_ALLOCATE(ctx, seen, args->n);
  for (int64_t i = 0; i < args->n; i++) {
    seen[i] = false;
    args->ptr[i + 1] = -1;
  }
  int32_t* start = args->ptr;
  *start = 0;
  for (int32_t seed = 0; seed < args->n; seed++) {
    if (seen[seed]) continue;
    const int32_t end = grow(args, ctx->fault, seen, seed, *start);
    if (end - *start >= args->least) *++start = end;
  }
  return PCOPS_OK;
}
