// Chooses a sampler. The limits are crossovers on x86-64: `python -m benchmarks.kernels sampling`.
//
// Variants: f32 f64
#include "common/sampling/kernels.h"
#include "cpu/sampling/sampling.h"

enum {
  // Up to either of these, pruning does not repay building the tree.
  FEW_POINTS = 128 * LANES,
  FEW_SAMPLES = 8 * LANES,
};

static int64_t most_samples(const sampling_args* a) {
  const pcops_clouds outputs = sampling_outputs(a);
  int64_t most = 0;
  for (int64_t b = 0; b < a->batch; b++) most = pcops_max(most, cloud_rows(&outputs, b));
  return most;
}

static bool can_run(pcops_kernel kernel, const sampling_args* a, int threads) {
  if (kernel == CPU_SAMPLING_STREAMED) return true;
  return a->dims <= 3 && a->n > 0 &&
         (kernel == CPU_SAMPLING_TREE || threads_for_cloud(a, a->n, threads) > 1);
}

static pcops_kernel fastest(const sampling_args* a, int threads) {
  if (a->dims > 3 || a->n <= FEW_POINTS || most_samples(a) <= FEW_SAMPLES)
    return CPU_SAMPLING_STREAMED;
  return threads_for_cloud(a, a->n, threads) > 1 ? CPU_SAMPLING_ROUNDS : CPU_SAMPLING_TREE;
}

pcops_status PCOPS_VARIANT(pcops_furthest_point_sample)(pcops_context* ctx,
                                                        const sampling_args* a) {
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, a, ctx->threads);
  pcops_note_kernel(kernel);
  if (kernel == CPU_SAMPLING_STREAMED) return PCOPS_VARIANT(pcops_sample_streamed)(ctx, a);
  return PCOPS_VARIANT(pcops_sample_in_tree)(ctx, a, kernel == CPU_SAMPLING_ROUNDS);
}
