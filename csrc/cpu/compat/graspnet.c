// The cylinder query, which reads the points in order until a row is full.
//
// Variants: f32
#include "common/compat/graspnet.h"

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

enum { BLOCK = 64, CHUNK_POINTS = 1 << 15 };

static void fill_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_graspnet_cylinders_args* a = state;
  for (int64_t row = begin; row < end; row++) {
    const cylinder c = cylinder_of(a, row);
    int32_t* idx = a->idx + row * a->k;
    int64_t count = 0;
    for (int64_t first = 0; first < a->n && count < a->k; first += BLOCK) {
      // Testing a block before listing it lets the compiler vectorise the test.
      const int64_t size = pcops_min(BLOCK, a->n - first);
      int32_t inside[BLOCK], any = 0;
      for (int64_t i = 0; i < size; i++) any |= inside[i] = cylinder_holds(&c, first + i);
      for (int64_t i = 0; any && i < size && count < a->k; i++) {
        if (inside[i]) idx[count++] = (int32_t)(first + i);
      }
    }
    for (const int32_t pad = count ? idx[0] : 0; count < a->k; count++) idx[count] = pad;
  }
}

pcops_status PCOPS_VARIANT(pcops_graspnet_cylinders)(pcops_context* ctx,
                                                     const pcops_graspnet_cylinders_args* a) {
  pcops_parallel(ctx, a->batch * a->m, CHUNK_POINTS / (a->n + a->k), fill_rows, (void*)a);
  return PCOPS_OK;
}
