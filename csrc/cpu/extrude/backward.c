// The gradient of extrusion: each column's sum over its filled levels.
//
// Variants: f32 f64 f16 bf16
#include "common/extrude/columns.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { CHUNK_VOXELS = 1 << 17 };

static void sum_columns(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_extrude_args* a = state;
  for (int64_t pixel = begin; pixel < end; pixel++) {
    const int64_t levels = extrude_levels(a, pixel), first = pixel * a->depth;
    const scalar* volume = a->in;
    vreal sums = vsplat(0);
    int64_t z = 0;
    for (; z + LANES <= levels; z += LANES) sums += vwiden(volume + first + z);
    real sum = vsum(sums);
    for (; z < levels; z++) sum += widen(volume[first + z]);
    ((scalar*)a->out)[pixel] = narrow(sum);
  }
}

pcops_status PCOPS_VARIANT(pcops_extrude_backward)(pcops_context* ctx,
                                                   const pcops_extrude_args* a) {
  pcops_parallel(ctx, a->pixels, CHUNK_VOXELS / (a->depth + 1), sum_columns, (void*)a);
  return PCOPS_OK;
}
