// Variants: f32 f64
#include "common/sampling.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

typedef struct {
  const sampling_args* args;
  pcops_fault_flag fault;
  real* nearest;
} job;

static bool is_finite(const real* point, int64_t dims) {
  bool finite = true;
  for (int64_t c = 0; c < dims; c++) finite &= isfinite(point[c]) != 0;
  return finite;
}

static real distance(const real* p, const real* q, int64_t dims) {
  if (dims == 3) return dist2(p[0] - q[0], p[1] - q[1], p[2] - q[2]);
  real sum = 0;
  for (int64_t c = 0; c < dims; c++) sum = real_fma(p[c] - q[c], p[c] - q[c], sum);
  return sum;
}

static void sample_clouds(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  const sampling_args* a = work->args;
  real* nearest = work->nearest + worker * a->n;
  for (int64_t b = begin; b < end; b++) {
    const real* points = (const real*)a->points + b * a->n * a->dims;
    const int64_t length = pcops_length(a->lengths, b, a->n, work->fault);
    int64_t* out = a->out + b * a->samples;
    int64_t count = 0, applied = 0;
    for (int64_t i = 0; i < length; i++) {
      nearest[i] = is_finite(points + i * a->dims, a->dims) ? INFINITY : -1;
    }
    for (int64_t s = 0; s < sampling_start_count(a); s++) {
      const int64_t i = sampling_start(a, b, s, length, work->fault);
      if (i < 0 || !is_finite(points + i * a->dims, a->dims)) continue;
      if (nearest[i] < 0) {
        pcops_report(work->fault, PCOPS_FAULT_START);
      } else {
        nearest[out[count++] = i] = -1;
      }
    }
    while (count < a->samples) {
      for (; applied < count; applied++) {
        for (int64_t i = 0; i < length; i++) {
          const real d = distance(points + i * a->dims, points + out[applied] * a->dims, a->dims);
          nearest[i] = d < nearest[i] ? d : nearest[i];
        }
      }
      int64_t best = -1;
      real top = -1;
      for (int64_t i = 0; i < length; i++) {
        if (nearest[i] > top) top = nearest[best = i];
      }
      if (best < 0) break;
      nearest[out[count++] = best] = -1;
    }
    while (count < a->samples) out[count++] = -1;
  }
}

pcops_status PCOPS_VARIANT(pcops_furthest_point_sample)(pcops_context* ctx,
                                                        const sampling_args* a) {
  job work = {.args = a, .fault = ctx->fault};
  PCOPS_SCRATCH(ctx, work.nearest, pcops_min(ctx->threads, a->batch) * a->n);
  pcops_parallel(ctx, a->batch, 1, sample_clouds, &work);
  return PCOPS_OK;
}
