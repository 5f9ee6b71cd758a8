// Sampling in the spatial index, a thread to a cloud unless there are threads to spare.
//
// Variants: f32 f64
#include "cpu/sampling/tree.h"

#include "cpu/base/parallel.h"

static void sample_cloud(const tree* t, sampled_cloud cloud) {
  const int root = t->index.levels - 1;
  furthest next = reset_node(t, root, 0, cloud.is_start);
  for (int64_t m = 0; m < cloud.count; m++) {
    next = lower_node(t, root, 0, start_point(&cloud, m), -1);
  }
  for (int64_t m = cloud.count; m < cloud.samples && next.nearest >= 0; m++) {
    cloud.out[m] = index_in(t, next.slot);
    t->nearest[next.slot] = UNAVAILABLE;
    next = lower_node(t, root, 0, point_in(t, next.slot), next.nearest == 0 ? next.slot : -1);
  }
}

typedef struct {
  const sampling_args* args;
  pcops_fault_flag fault;
  tree trees;      // the index of every cloud, and the distances of every worker
  bool* is_start;  // (workers, n)
} job;

static void sample_clouds(void* state, int64_t begin, int64_t end, int worker) {
  const job* work = state;
  for (int64_t b = begin; b < end; b++) {
    const tree t = tree_of(work->trees, b, worker);
    sample_cloud(&t,
                 open_cloud(work->args, b, work->fault, work->is_start + worker * work->args->n));
  }
}

pcops_status PCOPS_VARIANT(pcops_sample_in_tree)(pcops_context* ctx, const sampling_args* a,
                                                 int partitions) {
  job work = {.args = a, .fault = ctx->fault};
  const pcops_clouds clouds = sampling_clouds(a);
  spatial_index* index = &work.trees.index;
  cloud_order order;
  PCOPS_TRY(PCOPS_VARIANT(pcops_order_clouds)(ctx, &clouds, a->batch, a->dims, true, &order));
  PCOPS_TRY(PCOPS_VARIANT(pcops_index_clouds)(ctx, &clouds, a->batch, a->dims, order, index));
  const int64_t workers = pcops_min(ctx->threads, a->batch);
  PCOPS_TRY_ALLOCATE(ctx, work.trees.nearest, workers * index->leaf_count * LEAF_POINTS);
  PCOPS_TRY_ALLOCATE(ctx, work.is_start, workers * a->n);
  if (partitions > 1) {
    return PCOPS_VARIANT(pcops_sample_in_rounds)(ctx, a, work.trees, work.is_start, partitions);
  }
  PCOPS_TRY_ALLOCATE(ctx, work.trees.summaries, workers * index->node_count);
  pcops_parallel(ctx, a->batch, 1, sample_clouds, &work);
  return PCOPS_OK;
}
