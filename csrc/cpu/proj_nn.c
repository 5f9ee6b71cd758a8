// Variants: f32 f64
#include "common/proj_nn.h"

#include "cpu/parallel.h"

enum { CHUNK_CANDIDATES = 1 << 15 };

static void match_rows(void* state, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const pcops_proj_nn_args a = *(const pcops_proj_nn_args*)state;
  for (int64_t row = begin; row < end; row++) {
    const int64_t b = row / a.height;
    const real* camera = (const real*)a.cameras + (a.camera_per_image ? b * 9 : 0);
    for (int64_t i = row * a.width; i < (row + 1) * a.width; i++) {
      const real* point = (const real*)a.xyz0 + i * 3;
      proj_corner corner;
      a.out[i] = find_patch(&a, camera, point, &corner) ? search_patch(&a, b, point, corner) : -1;
    }
  }
}

pcops_status PCOPS_VARIANT(pcops_proj_nn)(pcops_context* ctx, const pcops_proj_nn_args* a) {
  const int64_t grain = CHUNK_CANDIDATES / (a->patch * a->patch) / a->width;
  pcops_parallel(ctx, a->batch * a->height, grain, match_rows, (void*)a);
  return PCOPS_OK;
}
