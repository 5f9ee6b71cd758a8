// Chooses a sampler. The limits are crossovers on x86-64: `python -m benchmarks.kernels sampling`.
//
// Variants: f32 f64
#include "common/sampling/kernels.h"
#include "cpu/sampling/tree.h"

enum {
  // Up to either of these, pruning does not repay building the tree.
  FEW_POINTS = 128 * LANES,
  FEW_SAMPLES = 8 * LANES,
  // The fewest points for which one more thread repays its part in each round.
  POINTS_PER_THREAD = 16384,
};

static int threads_per_cloud(const sampling_args* a, int threads) {
  return (int)pcops_min(pcops_min(threads / a->batch, a->n / POINTS_PER_THREAD), MAX_PARTITIONS);
}

static bool can_run(pcops_kernel kernel, const sampling_args* a, int threads) {
  if (kernel == CPU_SAMPLING_STREAMED) return true;
  return a->dims <= 3 && a->n > 0 &&
         (kernel == CPU_SAMPLING_TREE || threads_per_cloud(a, threads) > 1);
}

static pcops_kernel fastest(const sampling_args* a, int threads) {
  if (a->dims > 3 || a->n <= FEW_POINTS || a->samples <= FEW_SAMPLES) return CPU_SAMPLING_STREAMED;
  return threads_per_cloud(a, threads) > 1 ? CPU_SAMPLING_ROUNDS : CPU_SAMPLING_TREE;
}

pcops_status PCOPS_VARIANT(pcops_furthest_point_sample)(pcops_context* ctx,
                                                        const sampling_args* a) {
  const pcops_kernel kernel = PCOPS_CHOOSE(fastest, can_run, a, ctx->threads);
  pcops_note_kernel(kernel);
  if (kernel == CPU_SAMPLING_STREAMED) return PCOPS_VARIANT(pcops_sample_streamed)(ctx, a);
  const int threads = kernel == CPU_SAMPLING_ROUNDS ? threads_per_cloud(a, ctx->threads) : 1;
  return PCOPS_VARIANT(pcops_sample_in_tree)(ctx, a, threads);
}
